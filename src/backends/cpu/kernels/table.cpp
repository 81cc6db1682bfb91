// Gathers the kernels of the instruction set that this file is compiled for.
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/input_blocks.h"
#include "backends/cpu/kernels/int_product.h"
#include "backends/cpu/kernels/recurrent.h"
#include "backends/cpu/kernels/rowwise.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

void multiply_panel(const Panel& panel, uint8_t* scratch) {
  switch (panel.matrix.packing) {
    case Packing::kF32:
      return multiply_plain<F32Source>(panel);
    case Packing::kF16:
      return multiply_plain<F16Source>(panel);
    case Packing::kE4M3:
      return multiply_e4m3(panel);
    case Packing::kBF16:
      return multiply_plain<BF16Source>(panel);
    case Packing::kBF16Pairs:
#ifdef SLUICE_BF16_DOT
      return multiply_bf16_pairs(panel);
#else
      __builtin_trap();
#endif
    case Packing::kBits8:
      return multiply_codes<ByteCodes<true>>(panel, scratch);
    case Packing::kBits4:
      return multiply_codes<NarrowCodes<4>>(panel, scratch);
    case Packing::kFp4:
      return multiply_codes<TableCodes<false>>(panel, scratch);
    case Packing::kIq4:
      return multiply_codes<TableCodes<true>>(panel, scratch);
    case Packing::kBits5:
      return multiply_codes<NarrowCodes<5>>(panel, scratch);
    case Packing::kBits6:
      return multiply_codes<NarrowCodes<6>>(panel, scratch);
  }
}

void multiply(const Product& product, int first, int end, uint8_t* scratch) {
  for (int index = first; index < end; ++index) multiply_panel(Panel(product, index), scratch);
}

}  // namespace

extern constinit const Kernels kKernels = {
    .lanes = kLanes,
    .panel_width = kPanelWidth,
    .multiply = multiply,
    .to_blocks = to_blocks,
#ifdef SLUICE_BF16_DOT
    .to_bf16 = to_bf16,
#endif
    .to_f16 = to_f16,
#ifdef SLUICE_INT16_DOT
    .to_int16 = to_int16,
#endif
    .attend = attend,
    .merge_softmax = merge_softmax,
    .norm = norm,
    .rotate = rotate,
    .activate = activate,
    .glu = glu,
    .add = add,
    .scale = scale,
    .add_scaled = add_scaled,
    .convolve = convolve,
    .delta_step = delta_step,
};

}  // namespace sluice::cpu::SLUICE_ISA
