// GEMMs and embedding tables, in every encoding and every tile.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/backend/fixture.h"

namespace sluice::test {
namespace {

using enum Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

struct Format {
  const char* name;
  Encoding encoding;
  double bits;  // of a weight on the device, with its scales
};

constexpr int kWholeRow = 1 << 20;

const Format kFormats[] = {
    {"f32", {kF32}, 16},
    {"f16", {kF16}, 16},
    {"bf16", {kBF16}, 16},
    {"fp8 by channel", {.codes = kE4M3, .group_size = kWholeRow}, 8},
    {"fp8 by block", {.codes = kE4M3, .group_size = 128}, 8.25},
    {"q8_0", {.codes = kUint8, .zero = 128, .group_size = 32, .f16_scales = true}, 8.5},
    {"int8 with offsets", {.codes = kUint8, .zero = 128, .group_size = 16, .offsets = true}, 10},
    {"iq2_s", {kUint8, 128, 256, false, SubBlockScales::kInt8, 16, false}, 9},
    {"q4_0", {.codes = kUint4, .zero = 8, .group_size = 32, .f16_scales = true}, 4.5},
    {"int4 by channel", {.codes = kUint4, .zero = 8, .group_size = kWholeRow}, 4},
    {"awq", {.codes = kUint4, .group_size = 128, .offsets = true}, 4.5},
    {"q2_k", {kUint4, 0, 256, true, SubBlockScales::kInt8, 16, true}, 6},
    {"q4_k", {kUint4, 0, 256, true, SubBlockScales::kInt8, 32, true}, 5},
    {"q5_k", {kUint5, 0, 256, true, SubBlockScales::kInt8, 32, true}, 6},
    {"q6_k", {kUint6, 32, 256, true, SubBlockScales::kInt8, 16, false}, 7},
    {"iq4_xs", {kIq4, 0, 256, true, SubBlockScales::kInt8, 32, false}, 4.5},
    {"mxfp4", {kFp4, 0, kWholeRow, false, SubBlockScales::kE8M0, 32, false}, 4.25},
    {"nvfp4", {kFp4, 0, kWholeRow, false, SubBlockScales::kE4M3, 16, false}, 4.5},
    {"fp4 in groups, which no kernel reads", {.codes = kFp4, .group_size = 32}, 16},
};

// Neither fills a whole number of tiles, records or groups. There are two splits.
constexpr int kOutputs = 70;
constexpr int kColumns = 525;

class Gemm : public OnCuda {
 protected:
  Gemm() { precision_ = {}; }

  std::shared_ptr<RowsMatrix> weights_in(const Encoding& encoding) {
    auto matrix = weights(kOutputs, kColumns, encoding);
    if (encoding.sub_block_scales == SubBlockScales::kE4M3) matrix->encoded[3].sub_block_scales[1] |= 0x80;
    return matrix;
  }
};

// Each weight must come back where it was, but for the rounding of it and its scale to bf16.
TEST_F(Gemm, TablesGiveEachWeight) {
  for (const auto& [name, encoding, bits] : kFormats) {
    const MatrixPtr table = weights_in(encoding);
    graph_ = {};
    graph_.add(op::Embed{table});
    const Table found = harness({counting(kOutputs)}).run(0, kOutputs);
    for (int row = 0; row < kOutputs; ++row) {
      const std::vector<double> expected = matrix_row(*table, row);
      const double largest = std::abs(std::ranges::max(expected, {}, [](double x) { return std::abs(x); }));
      for (int i = 0; i < kColumns; ++i)
        ASSERT_NEAR(found[row][i], expected[i],
                    (encoding.offsets ? 2 * largest : std::abs(expected[i])) / 120)
            << name;
    }
  }
}

TEST_F(Gemm, MatchesTheInterpreterWithTheSameBitsInEveryTile) {
  for (const auto& [name, encoding, bits] : kFormats) {
    const MatrixPtr matrix = weights_in(encoding);
    graph_ = {};
    graph_.add(op::Linear{{matrix, normal(kOutputs)}}, {input(kColumns)});
    const std::vector<Token> sequence = tokens(66, kVocabulary);
    Harness runs = harness({sequence});
    const Table found = runs.run(0, 66);
    EXPECT_EQ(largest_difference(runs.run(0, 63), found), 0) << name;
    EXPECT_EQ(largest_difference(runs.run(0, 16), found), 0) << name;

    const Table expected = interpret(graph_, sequence);
    for (int output = 0; output < kOutputs; ++output) {
      const std::vector<double> row = matrix_row(*matrix, output);
      const double length = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
      for (size_t i = 0; i < sequence.size(); ++i)
        ASSERT_NEAR(found[i][output], expected[i][output], (encoding.codes == kF16 ? 0.002 : 0.02) * length)
            << name;
    }
  }
}

// With more tiles than a card has SMs, one block takes the splits in turn.
TEST_F(Gemm, SplitsGiveTheSameBitsInOneBlockAsInMany) {
  constexpr int kRows = 133 * 128;
  graph_.add(op::Linear{projection(3, 768, {kBF16})}, {input(768)});
  const std::vector<Token> all = counting(kVocabulary);
  const Table apart = harness({all}).run(0, kVocabulary);
  const std::vector<Token> many = tokens(kRows, kVocabulary);
  Harness runs = harness({many});
  const Table& together = runs.run(0, kRows);
  for (int row = 0; row < kRows; ++row) ASSERT_EQ(together[row], apart[many[row]]);
}

TEST_F(Gemm, WeightsStayCompact) {
  for (const auto& [name, encoding, bits] : kFormats) {
    const auto bytes_with = [&, &encoding = encoding](int columns) {
      graph_ = {};
      graph_.add(op::Linear{{std::make_shared<RowsMatrix>(64, columns, encoding)}},
                 {graph_.add(op::InputEmbeds{0, columns})});
      return static_cast<double>(backend()->profile(graph_, {1, 1, 1, 1}).weight_bytes);
    };
    EXPECT_EQ((bytes_with(2048) - bytes_with(1024)) * 8 / (64 * 1024), bits) << name;
  }
}

TEST_F(Gemm, ATiedTableIsStoredOnce) {
  const MatrixPtr table = weights(kVocabulary, 1024, {kBF16});
  graph_.add(op::Linear{{table}}, {graph_.add(op::Embed{table})});
  EXPECT_LT(backend()->profile(graph_, {1, 1, 1, 1}).weight_bytes, 1.1 * 64 * 1024 * 2);
  EXPECT_LT(error(), 1e-5);
}

TEST_F(Gemm, ExpertsOfMixedEncodingsAndQuantizationAtLoad) {
  op::Experts moe;
  for (int i = 0; i < 3; ++i) {
    moe.experts.push_back({projection(32, 64, kFormats[8].encoding), projection(32, 64, kFormats[5].encoding),
                           projection(64, 32, kFormats[8].encoding)});
  }
  graph_.add(moe, {input(64), graph_.add(op::TopKRouter{2}, {input(3)})});
  EXPECT_LT(error(), 0.04);

  precision_.quantization_bits = 4;
  const Value hidden = graph_.add(op::Linear{{weights(256, 256, {kBF16})}}, {input(256)});
  graph_.add(op::Linear{{weights(64, 256, {kBF16})}}, {hidden});
  EXPECT_LT(backend()->profile(graph_, {1, 1, 1, 1}).weight_bytes,
            kVocabulary * 256 * 4 + 256 * 256 + 64 * 256);
  EXPECT_LT(error(), 0.4);
}

}  // namespace
}  // namespace sluice::test
