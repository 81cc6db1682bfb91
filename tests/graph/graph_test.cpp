#include "graph/graph.h"
#include "graph/extensions.h"

#include <gmock/gmock.h>

#include <cmath>

#include "graph/numbers.h"
#include "graph/op_info.h"
#include "graph/output_names.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Tensor tensor_of(const std::vector<float>& values, std::vector<int64_t> shape) {
  return {"t", DType::kF32, std::move(shape), reinterpret_cast<const std::byte*>(values.data())};
}

std::vector<float> row_of(const MatrixPtr& matrix, int row) {
  EncodedRow encoded;
  encoded.resize(matrix->encoding(), matrix->columns());
  matrix->read_row(row, encoded);
  std::vector<float> weights(matrix->columns());
  decode_row(matrix->encoding(), encoded, weights);
  return weights;
}

TEST(Numbers, KnownValues) {
  EXPECT_EQ(f16_to_float(0xC500), -5);
  EXPECT_EQ(f16_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_float(0x7C00), INFINITY);
  EXPECT_EQ(bf16_to_float(0xC0A0), -5);
  EXPECT_EQ(e4m3_to_float(0xFE), -448);
  EXPECT_EQ(e4m3_to_float(0x01), 0x1p-9F);
  EXPECT_EQ(e8m0_to_float(130), 8);
}

template <typename Widen, typename Narrow>
void expect_nearest_even(int largest_code, Widen widen, Narrow narrow) {
  for (int code = 0; code < largest_code; ++code) {
    const float middle = (widen(code) + widen(code + 1)) / 2;
    ASSERT_EQ(narrow(widen(code)), code);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(narrow(middle), code + code % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, INFINITY)), code + 1);
    ASSERT_EQ(widen(narrow(-widen(code))), -widen(code));
  }
}

TEST(Numbers, NarrowingRoundsToNearestEvenAndSaturates) {
  expect_nearest_even(0x7BFF, f16_to_float, float_to_f16);
  expect_nearest_even(0x7E, e4m3_to_float, float_to_e4m3);
  expect_nearest_even(0x7E00, bf16_to_float, float_to_bf16);
  EXPECT_EQ(float_to_f16(-1e9F), 0xFBFF);
  EXPECT_EQ(float_to_e4m3(NAN), 0x7E);
}

TEST(Matrix, DecodesScalesSubBlockScalesAndOffsets) {
  const Encoding encoding{Encoding::Codes::kUint4, 8, 32, false, Encoding::SubBlockScales::kInt8, 16, true};
  const EncodedRow row{std::vector<uint8_t>(48, 11), {0.5F, 2}, {1, 0xFE, 4}, {10, 100}, {1, 2, 3}};
  std::vector<float> weights(48);
  decode_row(encoding, row, weights);
  EXPECT_EQ(weights[15], 3 * 0.5F + 10);
  EXPECT_EQ(weights[16], 3 * 0.5F * -2 + 20);
  EXPECT_EQ(weights[47], 3 * 2 * 4 + 300);
}

TEST(Matrix, Views) {
  const std::vector<float> values = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const Tensor tensor = tensor_of(values, {2, 2, 3});
  EXPECT_THAT(row_of(plain_matrix(tensor), 2), ElementsAre(6, 7, 8));
  EXPECT_THAT(row_of(transposed_matrix(tensor, 1), 2), ElementsAre(8, 11));
  EXPECT_THAT(row_of(slice_rows(plain_matrix(tensor), 1, 2, 2), 1), ElementsAre(9, 10, 11));
  EXPECT_THAT(row_of(select_rows(plain_matrix(tensor), {3, 1}), 1), ElementsAre(3, 4, 5));
  EXPECT_THAT([&] { slice_rows(plain_matrix(tensor), 2, 3); },
              ThrowsMessage<std::runtime_error>(HasSubstr("rows 2 to 4")));
  EXPECT_THAT([&] { transposed_matrix(tensor, 2); },
              ThrowsMessage<std::runtime_error>(HasSubstr("no slice 2")));
  EXPECT_THAT([&] { plain_matrix(tensor_of(values, {3, 0})); },
              ThrowsMessage<std::runtime_error>(HasSubstr("[3, 0]")));
}

TEST(Matrix, QuantizesWithinHalfAStep) {
  std::vector<float> values(75);
  for (int i = 0; i < 32; ++i) values[i] = std::sin(static_cast<float>(i));
  std::fill(values.begin() + 64, values.end(), -0.25F);
  for (const auto& [bits, step] : {std::pair{8, 1 / 127.0F}, {4, 2 / 15.0F}}) {
    EXPECT_THAT(row_of(quantized(plain_matrix(tensor_of(values, {1, 75})), bits), 0),
                testing::Pointwise(testing::FloatNear(step / 2), values));
  }
}

TEST(Graph, AFailureNamesTheOpWhatItNeededAndWhatItGot) {
  const std::vector<float> values(12);
  Graph graph;
  const Value x = graph.add(op::Embed{plain_matrix(tensor_of(values, {2, 6}))});
  const auto expect_refusal = [&](const Op& op, const std::vector<Value>& inputs, const char* message) {
    EXPECT_THAT([&] { graph.add(op, inputs); }, ThrowsMessage<std::invalid_argument>(message));
  };
  expect_refusal(op::Linear{{plain_matrix(tensor_of(values, {3, 4}))}}, {x},
                 "linear: the input width must be 4, not 6");
  expect_refusal(op::Norm{4}, {x}, "norm: the input width must be a multiple of 4, not 6");
  expect_refusal(op::Add{}, {x}, "add: the input count must be 2, not 1");
  expect_refusal(op::TopKRouter{7}, {x}, "top_k_router: the top_k must be from 1 to 6, not 7");
  expect_refusal(op::Scale{}, {Value{}}, "an input is no value of this graph");
  EXPECT_EQ(graph.nodes().size(), 1);
}

TEST(Graph, AnOutputNeedsAFreeNameAndAValueOfTheDecoder) {
  Graph graph;
  const Value encoded = graph.add(op::InputEmbeds{0, 4});
  graph.end_encoder();
  const Value x = graph.add(op::InputEmbeds{0, 4});
  const Value empty = graph.add(op::KvWrite{graph.add_cache({1, 4})}, {x, x});
  graph.add_output("x", x);
  const auto expect_refusal = [&](std::string_view name, Value value, const char* message) {
    EXPECT_THAT([&] { graph.add_output(name, value); }, ThrowsMessage<std::invalid_argument>(message));
  };
  expect_refusal("x", x, "the output 'x' exists already");
  expect_refusal(kMainOutput, x, "the output 'output' exists already");
  for (const Value value : {encoded, empty, Value{9, 4}})
    expect_refusal("y", value, "the output 'y' is no value of this graph");
  EXPECT_THROW(graph.end_encoder(), std::invalid_argument);
  EXPECT_EQ(graph.outputs().size(), 1);
}

// The names of all ops of which `property` holds.
template <typename... Ops>
std::vector<std::string_view> ops_where(const std::variant<Ops...>&, bool (*property)(const OpInfo&)) {
  std::vector<std::string_view> names;
  for (const OpInfo& about : {info(Ops{})...}) {
    if (property(about)) names.push_back(about.name);
  }
  return names;
}

TEST(OpInfo, SaysWhichOpsKeepStateOrMixRows) {
  EXPECT_THAT(ops_where(Op(), [](const OpInfo& op) { return op.writes_state(); }),
              ElementsAre("KvWrite", "CausalConv", "GatedDelta", "Compress", "NgramEmbed", "SelectiveScan",
                          "PreviousRow"));
  EXPECT_THAT(ops_where(Op(), [](const OpInfo& op) { return !op.is_row_wise(); }),
              ElementsAre("Attention", "CausalConv", "GatedDelta", "MaskedAttention", "Indexer",
                          "SparseAttention", "Compress", "NgramEmbed", "SelectiveScan", "PreviousRow"));
  EXPECT_THAT(ops_where(Op(), [](const OpInfo& op) { return op.in_place && !op.is_row_wise(); }),
              testing::IsEmpty());
  EXPECT_THAT(ops_where(Op(), [](const OpInfo& op) { return op.sharding == OpInfo::Sharding::kUnsupported; }),
              ElementsAre("Lora", "AllReduce"));
}

TEST(Extensions, ThoseNotImplementedAreRefusedByName) {
  Graph graph;
  const Value x = graph.add(op::InputEmbeds{0, 8});
  const int cache = graph.add_cache({1, 8});
  graph.add(op::KvWrite{cache}, {x, x});
  graph.add(op::Attention{cache}, {x});
  EXPECT_EQ(require_extensions(graph, {}, "it"), std::nullopt);
  graph.add(op::Attention{.cache = cache, .soft_cap = 50}, {x});
  graph.add(op::TopKRouter{.top_k = 2, .scoring = op::TopKRouter::Scoring::kSigmoid}, {x});
  EXPECT_EQ(require_extensions(graph, {}, "it"), "it cannot run this model's Attention op with a soft cap");
  EXPECT_EQ(require_extensions(graph, {Extension::kSoftCap}, "it"),
            "it cannot run this model's TopKRouter op with scores other than a softmax");
  EXPECT_EQ(require_extensions(graph, {Extension::kSoftCap, Extension::kRouterScoring}, "it"), std::nullopt);
}

TEST(OpInfo, GivesTheShapeOfAState) {
  const auto shape = [](const Op& op) { return std::vector{info(op).state_rows, info(op).state_width}; };
  EXPECT_THAT(shape(op::CausalConv{4, std::vector<float>(40)}), ElementsAre(3, 10));
  EXPECT_THAT(shape(op::GatedDelta{2, 6, 16, 20}), ElementsAre(6 * 16, 20));
  EXPECT_THAT(shape(op::KvWrite{}), ElementsAre(0, 0));
}

}  // namespace
}  // namespace sluice
