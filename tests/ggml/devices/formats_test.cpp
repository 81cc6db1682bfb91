// Every encoding keeps a compact type, and its weights.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "ggml/devices/fixture.h"

namespace sluice::test {
namespace {

using enum Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

constexpr int kWholeRow = 1 << 20;
constexpr int kOutputs = 64;
constexpr int kColumns = 512;

struct Case {
  Encoding encoding;
  const char* note;
  // GGUF's types have fewer bits for these than the encoding allows.
  int code_count = 256;
  int lowest_scale = 0;
  int scale_count = 0;
};

const Case kCases[] = {
    {{kF32}, "held as f32"},
    {{kF16}, "held as f16"},
    {{kBF16}, "held as bf16"},
    {{.codes = kUint8, .zero = 128, .group_size = 32, .f16_scales = true}, "held as q8_0"},
    {{.codes = kUint8, .zero = 128, .group_size = kWholeRow}, "held as q8_0"},
    {{.codes = kUint4, .zero = 8, .group_size = 128, .f16_scales = true}, "held as q4_0"},
    {{.codes = kUint4, .zero = 8, .group_size = 128, .offsets = true}, "held as q4_1"},
    {{.codes = kUint5, .zero = 16, .group_size = 32, .f16_scales = true}, "held as q5_0"},
    {{.codes = kUint5, .group_size = 32, .f16_scales = true, .offsets = true}, "held as q5_1"},
    {{.codes = kIq4, .group_size = 32, .f16_scales = true}, "held as iq4_nl"},
    {{kUint4, 0, 256, true, SubBlockScales::kInt8, 16, true}, "held as q2_K", 4, 0, 16},
    {{kUint4, 4, 256, true, SubBlockScales::kInt8, 16, false}, "held as q3_K", 8, -32, 64},
    {{kUint4, 0, 256, true, SubBlockScales::kInt8, 32, true}, "held as q4_K", 16, 0, 64},
    {{kUint5, 0, 256, true, SubBlockScales::kInt8, 32, true}, "held as q5_K", 32, 0, 64},
    {{kUint6, 32, 256, true, SubBlockScales::kInt8, 16, false}, "held as q6_K"},
    {{kIq4, 0, 256, true, SubBlockScales::kInt8, 32, false}, "held as iq4_xs", 16, -32, 64},
    {{kFp4, 0, kWholeRow, false, SubBlockScales::kE8M0, 32, false}, "held as mxfp4"},
    {{kFp4, 0, kWholeRow, false, SubBlockScales::kE4M3, 16, false}, "held as nvfp4"},
    {{.codes = kE4M3, .group_size = 128}, "converted to q8_0"},
    {{.codes = kUint8, .zero = 128, .group_size = 16, .offsets = true}, "converted to q8_0"},
};

class Formats : public OnDevice {
 protected:
  MatrixPtr matrix_for(const Case& format, int rows, int columns) {
    const std::shared_ptr<RowsMatrix> matrix = weights(rows, columns, format.encoding);
    for (EncodedRow& row : matrix->encoded) {
      if (format.scale_count == 0) continue;
      for (uint8_t& code : row.codes) code %= format.code_count;
      for (auto* part : {&row.sub_block_scales, &row.sub_block_offsets}) {
        for (uint8_t& scale : *part) scale = format.lowest_scale + scale % format.scale_count;
      }
    }
    return matrix;
  }

  // As a fraction of the results' size, so that a weight in the wrong place gives about 1.
  double relative_error(const Graph& graph, const ggml::Options& chosen, int chunk_rows) {
    const std::vector<Token> sequence = counting(12);
    const Table expected = interpret(graph, sequence);
    const Table zeros(expected.size(), std::vector<double>(expected[0].size()));
    return largest_difference(Harness(compiler(graph, chosen), {sequence}).run(0, chunk_rows), expected) /
           largest_difference(zeros, expected);
  }

  std::vector<std::string> notes(const Graph& graph, const ggml::Options& chosen) const {
    return ggml::footprint(graph, {1, 1, 1, 1}, chosen).notes;
  }
};

TEST_P(Formats, OfAProjection) {
  for (const Case& format : kCases) {
    Graph graph;
    graph.add(op::Linear{{matrix_for(format, kOutputs, kColumns)}}, {input(graph, 12, kColumns)});
    EXPECT_THAT(notes(graph, options(false)), testing::ElementsAre(testing::EndsWith(format.note)));
    // Activations are rounded to 8 bits.
    EXPECT_LT(relative_error(graph, options(false), 11), 0.015) << format.note;
    EXPECT_LT(relative_error(graph, options(), 11), bound(1e-5, 5e-3)) << format.note;
  }
}

TEST_P(Formats, OfExpertsWithScalesForRows) {
  const Case& nvfp4 = *std::ranges::find(kCases, std::string_view("held as nvfp4"), &Case::note);
  op::Experts moe;
  for (int i = 0; i < 4; ++i)
    moe.experts.push_back(
        {{matrix_for(nvfp4, 64, 128)}, {matrix_for(nvfp4, 64, 128)}, {matrix_for(nvfp4, 128, 64)}});
  Graph graph;
  graph.add(moe, {input(graph, 12, 128), graph.add(op::TopKRouter{2}, {input(graph, 12, 4)})});
  EXPECT_LT(relative_error(graph, options(false), 11), 0.03);
}

TEST_P(Formats, RowsThatFillNoWholeBlockAreWidened) {
  Graph graph;
  graph.add(op::Linear{{weights(kOutputs, 72, {.codes = kUint4, .zero = 8, .group_size = 32})}},
            {input(graph, 12, 72)});
  EXPECT_THAT(notes(graph, options(false)), testing::ElementsAre(testing::EndsWith("converted to f16")));
  EXPECT_LT(relative_error(graph, options(false), 11), 5e-3);
}

TEST_P(Formats, QuantizingAtLoadKeepsEightBitsForTheOutput) {
  Graph graph;
  const Value hidden = graph.add(op::Linear{{weights(64, 64)}}, {input(graph, 12, 64)});
  graph.add(op::Linear{{weights(64, 64)}}, {hidden});
  ggml::Options chosen = options(false);
  chosen.precision.quantization_bits = 4;
  EXPECT_THAT(notes(graph, chosen), testing::ElementsAre("weights are held as q4_1, q8_0"));
  EXPECT_LT(relative_error(graph, chosen, 11), 0.15);
}

SLUICE_ON_DEVICE(Formats);

}  // namespace
}  // namespace sluice::test
