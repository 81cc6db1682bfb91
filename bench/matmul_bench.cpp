// Times the matmul kernels alone, on one thread, and prints billions of multiply-adds a second as JSON.
// matmul.py runs it beside oneDNN.
//
//   matmul_bench {bf16 | w8a8 | q8_0} OUTPUTS INPUTS ROWS...
#include <algorithm>
#include <cstring>
#include <random>
#include <stdexcept>

#include "backends/cpu/activations.h"
#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/packing.h"
#include "command.h"

namespace {

using namespace sluice;
using namespace sluice::bench;
using namespace sluice::cpu;

// As in a model, each matmul finds its weights in memory, not in a cache.
constexpr size_t kWeightBytes = size_t{256} << 20;
// The matmul stage's usual strip.
constexpr int kStripRows = 96;

class RandomMatrix final : public Matrix {
 public:
  using Matrix::Matrix;

  void read_row(int row, EncodedRow& out) const override {
    std::minstd_rand random(row + 1);
    std::ranges::generate(out.codes, [&] { return static_cast<uint8_t>(random()); });
    for (size_t i = 1; encoding().is_plain() && i < out.codes.size(); i += 2) out.codes[i] = 0x3C;
    std::ranges::fill(out.scales, 1);
  }
  void release_rows(int, int) const override {}
};

Encoding encoding_named(const std::string& name, int inputs) {
  if (name == "bf16") return {.codes = Encoding::Codes::kBF16};
  if (name != "w8a8" && name != "q8_0")
    throw std::invalid_argument("'" + name + "' is not bf16, w8a8 or q8_0");
  return {.codes = Encoding::Codes::kUint8,
          .zero = 128,
          .group_size = name == "q8_0" ? kQuantBlock : inputs,
          .f16_scales = name == "q8_0"};
}

const Kernels& best_kernels() {
  const std::vector<InstructionSet> sets = known_instruction_sets();
  return *std::ranges::find_if(sets, [](const InstructionSet& set) {
            return set.kernels != nullptr;
          })->kernels;
}

// The median over passes through each copy of the weights. The inputs are converted beforehand.
double rate(const Kernels& kernels, PackedMatrix packed, InputFormat format, int copies, int rows) {
  const size_t input_stride = padded_stride(format.row_bytes(packed.columns));
  const size_t output_stride = padded_stride(packed.rows * sizeof(float)) / sizeof(float);
  const Memory input(rows * input_stride);
  const Memory output(rows * output_stride * sizeof(float));
  const Memory scratch(kScratchPerBlock * packed.blocks * kernels.panel_width);
  std::mt19937 random(1);
  std::vector<float> values(packed.columns);
  std::vector<const uint8_t*> inputs;
  for (int row = 0; row < rows; ++row) {
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
    format.convert(kernels, values.data(), packed.columns, input.data() + row * input_stride);
    inputs.push_back(input.data() + row * input_stride);
  }

  uint8_t* weights = packed.data;
  std::vector<double> times;
  for (const auto start = Clock::now(); times.size() < 3 || seconds_since(start) < 0.15;) {
    packed.data = weights + times.size() % copies * packed_bytes(packed);
    const auto pass_start = Clock::now();
    for (int first = 0; first < rows; first += kStripRows) {
      float* out = reinterpret_cast<float*>(output.data()) + first * output_stride;
      kernels.matmul({&packed, &inputs[first], std::min(kStripRows, rows - first), out, output_stride}, 0,
                     packed.panels, scratch.data());
    }
    times.push_back(seconds_since(pass_start));
  }
  std::ranges::sort(times);
  return 1e-9 * rows * packed.rows * packed.columns / times[times.size() / 2];
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 4)
    throw std::invalid_argument("give a format, outputs, inputs and a number of rows");
  std::vector<int> sizes;
  for (size_t i = 1; i < arguments.size(); ++i) {
    sizes.push_back(std::stoi(arguments[i]));
    if (sizes.back() < 1) throw std::invalid_argument("the size " + arguments[i] + " is not positive");
  }
  const Kernels& kernels = best_kernels();
  const RandomMatrix matrix(sizes[0], sizes[1], encoding_named(arguments[0], sizes[1]));
  PackedMatrix packed = plan_packing(matrix, kernels, true);
  const size_t bytes = packed_bytes(packed);
  const auto copies = static_cast<int>(divide_up(kWeightBytes, bytes));
  const Memory weights(copies * bytes);
  packed.data = weights.data();
  pack_panels(matrix, packed, kernels, 0, packed.panels);
  for (int copy = 1; copy < copies; ++copy) std::memcpy(packed.data + copy * bytes, packed.data, bytes);
  for (size_t i = 2; i < sizes.size(); ++i)
    std::printf("%s%.1f", i == 2 ? "[" : ", ",
                rate(kernels, packed, input_format(matrix, packed), copies, sizes[i]));
  std::printf("]\n");
}

}  // namespace

int main(int count, char** arguments) { return run_command(count, arguments, run); }
