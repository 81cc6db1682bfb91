// Matmuls, in every encoding and at every row count.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/harness.h"

namespace sluice::test {
namespace {

using enum Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

struct Format {
  const char* name;
  Encoding encoding;
};

constexpr int kWholeRow = 1 << 20;

constexpr Format kFormats[] = {
    {"f32", {kF32}},
    {"f16", {kF16}},
    {"bf16", {kBF16}},
    {"fp8 by channel", {.codes = kE4M3, .group_size = kWholeRow}},
    {"fp8 by block", {.codes = kE4M3, .group_size = 128}},
    {"q8_0", {.codes = kUint8, .zero = 128, .group_size = 32, .f16_scales = true}},
    {"int8 by channel", {.codes = kUint8, .zero = 128, .group_size = kWholeRow}},
    {"int8 by channel with offsets",
     {.codes = kUint8, .zero = 128, .group_size = kWholeRow, .offsets = true}},
    {"int8 with offsets", {.codes = kUint8, .zero = 128, .group_size = 16, .offsets = true}},
    {"q4_0", {.codes = kUint4, .zero = 8, .group_size = 32, .f16_scales = true}},
    {"awq", {.codes = kUint4, .group_size = 128, .offsets = true}},
    {"q5_0", {.codes = kUint5, .zero = 16, .group_size = 32, .f16_scales = true}},
    {"q2_k", {kUint4, 0, 256, true, SubBlockScales::kInt8, 16, true}},
    {"q3_k", {kUint4, 4, 256, true, SubBlockScales::kInt8, 16, false}},
    {"two bits", {kUint4, 0, 256, true, SubBlockScales::kInt8, 16, true, 2}},
    {"three bits", {kUint4, 4, 256, true, SubBlockScales::kInt8, 16, false, 3}},
    {"q4_k", {kUint4, 0, 256, true, SubBlockScales::kInt8, 32, true}},
    {"q5_k", {kUint5, 0, 256, true, SubBlockScales::kInt8, 32, true}},
    {"q6_k", {kUint6, 32, 256, true, SubBlockScales::kInt8, 16, false}},
    {"six bits from zero", {.codes = kUint6, .group_size = 32}},
    {"iq4_xs", {kIq4, 0, 256, true, SubBlockScales::kInt8, 32, false}},
    {"mxfp4", {kFp4, 0, kWholeRow, false, SubBlockScales::kE8M0, 32, false}},
    {"nvfp4", {kFp4, 0, kWholeRow, false, SubBlockScales::kE4M3, 16, false}},
};

// Neither fills a whole number of panels, blocks or groups.
constexpr int kOutputs = 70;
constexpr int kColumns = 301;

class MatMul : public OnEachInstructionSet {
 protected:
  static Graph projection_of(const MatrixPtr& inputs, const MatrixPtr& weight, std::vector<float> bias = {}) {
    Graph graph;
    graph.add(op::Linear{{weight, std::move(bias)}}, {graph.add(op::Embed{inputs})});
    return graph;
  }

  double error_of(const Graph& graph, int rows, const CpuOptions& options) {
    return largest_difference(Harness(graph, options, {counting(rows)}).run(0, rows),
                              interpret(graph, counting(rows)));
  }

  MatrixPtr normal_inputs(int rows) {
    return matrix_of(rows, kColumns, [values = normal(rows * kColumns)](int row, int column) {
      return values[row * kColumns + column];
    });
  }
};

// One input at a time survives any rounding of activations, so each weight must come back where it was.
TEST_P(MatMul, RecoverEachWeight) {
  const MatrixPtr identity =
      matrix_of(kColumns, kColumns, [](int row, int column) { return row == column ? -2.0F : 0.0F; });
  for (const auto& [name, encoding] : kFormats) {
    const Graph graph = projection_of(identity, weights(kOutputs, kColumns, encoding), normal(kOutputs));
    EXPECT_LT(error_of(graph, kColumns, options(false)), 2e-6) << name;
  }
}

TEST_P(MatMul, MatchTheInterpreter) {
  for (const auto& [name, encoding] : kFormats) {
    const MatrixPtr matrix = weights(kOutputs, kColumns, encoding);
    const Graph graph = projection_of(normal_inputs(9), matrix);
    EXPECT_LT(error_of(graph, 9, options(true)), 2e-5) << name;

    // Rounding moves a standard normal input by about 0.01, and so a result by that times its weights'
    // length.
    const bool exact_inputs = encoding.codes == kF32 || encoding.codes == kF16 || encoding.codes == kE4M3;
    const double deviation = exact_inputs ? 1e-6 : 0.01;
    const Table expected = interpret(graph, counting(9));
    const Table got = Harness(graph, options(false), {counting(9)}).run(0, 9);
    for (int output = 0; output < kOutputs; ++output) {
      const std::vector<double> row = matrix_row(*matrix, output);
      const double length = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
      for (int i = 0; i < 9; ++i)
        ASSERT_NEAR(got[i][output], expected[i][output], 5 * deviation * length) << name;
    }
  }
}

TEST_P(MatMul, GiveTheSameBitsAtEveryRowCount) {
  for (const auto& [name, encoding] : kFormats) {
    Harness harness(projection_of(normal_inputs(14), weights(kOutputs, kColumns, encoding)), options(false),
                    {counting(14)});
    const Table alone = harness.run(0, 1);
    for (const int rows : {2, 3, 4, 5, 6, 7, 14})
      EXPECT_EQ(largest_difference(harness.run(0, rows), alone), 0) << name << rows;
  }
}

// One of each size that GGUF has. The last entry has the largest values, for the sums that could overflow.
const std::vector<Codebook>& codebooks() {
  static const std::vector<Codebook> all = [] {
    std::vector<Codebook> made;
    std::mt19937 random(1);
    for (const auto& [width, entries] :
         {std::pair{8, 4096}, {8, 256}, {8, 512}, {8, 1024}, {4, 256}, {4, 512}}) {
      Codebook& codebook =
          made.emplace_back(Codebook{.width = width, .has_signs = entries < 4096, .unit = 0.125F});
      for (int i = 0; i < (entries - 1) * width; ++i)
        codebook.values.push_back(
            static_cast<int8_t>(codebook.has_signs ? 6 + random() % 8 * 8 : 63 - random() % 8 * 18));
      codebook.values.insert(codebook.values.end(), width, codebook.has_signs ? 62 : 63);
    }
    return made;
  }();
  return all;
}

TEST_P(MatMul, PackACodebooksIndicesWithoutLoss) {
  constexpr int kWidth = 304;  // ends in half a block
  const MatrixPtr inputs = matrix_of(
      kWidth + 1, kWidth, [](int row, int column) { return row == column || row == kWidth ? 1.0F : 0.0F; });
  for (const Codebook& codebook : codebooks()) {
    const Encoding encoding{.codes = kUint8,
                            .zero = 128,
                            .group_size = 256,
                            .sub_block_scales = SubBlockScales::kInt8,
                            .sub_block_size = codebook.values.size() % 4096 == 0 ? 16 : 32,
                            .codebook = &codebook};
    const auto matrix = weights(21, kWidth, encoding);
    std::ranges::fill(matrix->encoded[0].codes, 128 + codebook.values.back());
    const Graph graph = projection_of(inputs, matrix);
    Table expected = interpret(graph, counting(kWidth + 1));
    Harness harness(graph, options(false), {counting(kWidth + 1)});
    Table got = harness.run(0, kWidth + 1);
    EXPECT_EQ(largest_difference(harness.run(0, 1), got), 0);
    double total_weight = 0;
    for (const double weight : matrix_row(*matrix, 0)) total_weight += std::abs(weight);
    EXPECT_NEAR(got.back()[0], expected.back()[0], total_weight / 100);
    got.pop_back();
    expected.pop_back();
    EXPECT_LT(largest_difference(got, expected), 2e-6) << codebook.values.size();
  }
}

TEST_P(MatMul, GiveTheSameBitsInStrips) {
  constexpr int kRows = 500;
  Harness harness(projection_of(normal_inputs(kRows), weights(9, kColumns)), options(), {counting(kRows)});
  const Table small_batches = harness.run(0, 50);
  EXPECT_EQ(largest_difference(harness.run(0, kRows), small_batches), 0);
}

// The largest codes multiply inputs of one magnitude, in every pattern of zeros and signs over a step and in
// runs of every length. An overflow anywhere would be off by 2^16 units, which is several times the bound.
TEST_P(MatMul, NeverOverflow) {
  constexpr int kPatterns = 81;
  const MatrixPtr inputs = matrix_of(kPatterns + 64, 32, [](int row, int column) {
    const int digit = row / static_cast<int>(std::lround(std::pow(3, column % 4))) % 3;
    if (row < kPatterns) return static_cast<float>(digit - 1);
    return column <= (row - kPatterns) / 2 ? (row % 2 == 0 ? 1.0F : -1.0F) : 0.0F;
  });
  for (const auto& [name, encoding] : kFormats) {
    if (encoding.is_plain() || encoding.codes == kE4M3 || encoding.offsets) continue;
    const uint8_t top = encoding.used_bits != 0    ? (1 << encoding.used_bits) - 1
                        : encoding.codes == kUint8 ? 255
                        : encoding.codes == kUint6 ? 63
                        : encoding.codes == kUint5 ? 31
                                                   : 15;
    const uint8_t bottom = encoding.codes == kFp4 ? 7 : 0;
    const auto matrix = weights(16, 32, encoding);
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 32; ++column)
        matrix->encoded[row].codes[column] = (row >> column % 4) % 2 == 0 ? top : bottom;
    }
    const Graph graph = projection_of(inputs, matrix);
    const Table expected = interpret(graph, counting(inputs->rows()));
    const Table got = Harness(graph, options(false), {counting(inputs->rows())}).run(0, inputs->rows());
    for (int output = 0; output < 16; ++output) {
      double total_weight = 0;
      for (const double weight : matrix_row(*matrix, output)) total_weight += std::abs(weight);
      for (size_t row = 0; row < got.size(); ++row) {
        ASSERT_NEAR(got[row][output], expected[row][output], total_weight / 50) << name << " row " << row;
      }
    }
  }
}

// With a plain int8 for each input, the first outlier would round all the others to a level or two.
TEST_P(MatMul, KeepTheSmallInputsOfATokenWithOutliers) {
  constexpr int kRows = 13;
  constexpr int kWidth = 1000;
  const auto is_outlier = [](int row, int column) { return column == 77 * row || column == kWidth - 1; };
  const MatrixPtr inputs =
      matrix_of(kRows, kWidth, [&, values = normal(kRows * kWidth)](int row, int column) {
        return is_outlier(row, column) ? (row % 2 == 0 ? 200.0F : -30.0F) : values[row * kWidth + column];
      });
  for (const bool offsets : {false, true}) {
    const auto matrix =
        weights(21, kWidth, {.codes = kUint8, .zero = 128, .group_size = kWholeRow, .offsets = offsets});
    const Graph graph = projection_of(inputs, matrix);
    const Table expected = interpret(graph, counting(kRows));
    Harness harness(graph, options(false), {counting(kRows)});
    const Table got = harness.run(0, kRows);
    EXPECT_EQ(largest_difference(harness.run(0, 1), got), 0);
    double squares = 0;
    for (int output = 0; output < matrix->rows(); ++output) {
      const std::vector<double> row = matrix_row(*matrix, output);
      const double length_squared = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
      for (int i = 0; i < kRows; i += 2)
        squares += std::pow(got[i][output] - expected[i][output], 2) / length_squared;
      for (int i = 1; i < kRows; i += 2)
        ASSERT_NEAR(got[i][output], expected[i][output], 0.1 * std::sqrt(length_squared));
    }
    constexpr int kEvenRows = kRows / 2 + 1;
    // A step of 200 / 127 has an error of 0.45.
    EXPECT_LT(std::sqrt(squares / matrix->rows() / kEvenRows), 0.09);
  }
}

// The first is the longest row that is summed in integers.
TEST_P(MatMul, NeverOverflowOverAWholeRow) {
  for (const int width : {1 << 16, (1 << 17) + 2048}) {
    const MatrixPtr inputs = matrix_of(3, width, [](int row, int column) {
      return row == 0 ? 1.0F : row == 1 ? -1.0F : column % 8 < 4 ? 1.0F : -1.0F;
    });
    const auto matrix = weights(3, width, {.codes = kUint8, .zero = 128, .group_size = kWholeRow});
    for (int column = 0; column < width; ++column) {
      matrix->encoded[0].codes[column] = 0;
      matrix->encoded[1].codes[column] = 255;
      matrix->encoded[2].codes[column] = column % 8 < 4 ? 0 : 255;
    }
    for (EncodedRow& row : matrix->encoded) row.scales = {1.0F / 128 / static_cast<float>(width)};
    const Graph graph = projection_of(inputs, matrix);
    EXPECT_LT(largest_difference(Harness(graph, options(false), {counting(3)}).run(0, 3),
                                 interpret(graph, counting(3))),
              0.04)
        << width;
  }
}

TEST_P(MatMul, PassOnATokensNotANumber) {
  const MatrixPtr inputs = matrix_of(3, kColumns, [](int row, int column) {
    return row == 2 ? 0 : column != 40 ? static_cast<float>(column) : row == 0 ? NAN : INFINITY;
  });
  const Graph graph =
      projection_of(inputs, weights(1, kColumns, {.codes = kUint8, .zero = 128, .group_size = kWholeRow}));
  const Table got = Harness(graph, options(false), {counting(3)}).run(0, 3);
  EXPECT_FALSE(std::isfinite(got[0][0]));
  EXPECT_FALSE(std::isfinite(got[1][0]));
  EXPECT_EQ(got[2][0], 0);
}

TEST_P(MatMul, QuantizeAtLoad) {
  Graph graph;
  const Value hidden = graph.add(op::Linear{{weights(256, 256, {kBF16})}}, {input(graph, 8, 256)});
  graph.add(op::Linear{{weights(64, 256, {kBF16})}}, {hidden});
  const auto with_bits = [&](int bits) {
    CpuOptions quantizing = options(false);
    quantizing.precision.quantization_bits = bits;
    return quantizing;
  };
  const auto bytes_with = [&](int bits) {
    return static_cast<double>(with_bits(bits).backend().profile(graph, {}).weight_bytes);
  };
  // Padding is the same at every width. A block takes 64 bytes in bf16, 34 in int8 and 20 in int4.
  EXPECT_EQ(bytes_with(0) - bytes_with(8), 320 * 8 * (64 - 34));
  EXPECT_EQ(bytes_with(8) - bytes_with(4), 256 * 8 * (34 - 20));
  EXPECT_LT(error_of(graph, 8, with_bits(8)), 0.07);
  EXPECT_LT(error_of(graph, 8, with_bits(4)), 0.35);
}

SLUICE_ON_EACH_INSTRUCTION_SET(MatMul);

}  // namespace
}  // namespace sluice::test
