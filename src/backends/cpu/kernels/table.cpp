// Gathers the kernels of the instruction set that this file is compiled for.
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/channel_matmul.h"
#include "backends/cpu/kernels/codebook_matmul.h"
#include "backends/cpu/kernels/float_matmul.h"
#include "backends/cpu/kernels/input_blocks.h"
#include "backends/cpu/kernels/int_matmul.h"
#include "backends/cpu/kernels/recurrent.h"
#include "backends/cpu/kernels/rowwise.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

void matmul_panel(const Panel& panel, uint8_t* scratch) {
  switch (panel.matrix.packing) {
    case Packing::kF32:
      return matmul_float<F32Source>(panel);
    case Packing::kF16:
      return matmul_float<F16Source>(panel);
    case Packing::kE4M3:
      return matmul_e4m3(panel);
    case Packing::kBF16:
      return matmul_float<BF16Source>(panel);
    case Packing::kBF16Pairs:
#ifdef SLUICE_BF16_DOT
      return matmul_bf16_pairs(panel);
#else
      __builtin_trap();
#endif
    case Packing::kBits8:
      return matmul_int<ByteCodes<true>>(panel, scratch);
    case Packing::kChannelBits8:
      return matmul_channel(panel);
    case Packing::kBits4:
      return matmul_int<NarrowCodes<4>>(panel, scratch);
    case Packing::kFp4:
      return matmul_int<TableCodes<false>>(panel, scratch);
    case Packing::kIq4:
      return matmul_int<TableCodes<true>>(panel, scratch);
    case Packing::kBits5:
      return matmul_int<NarrowCodes<5>>(panel, scratch);
    case Packing::kBits6:
      return matmul_int<NarrowCodes<6>>(panel, scratch);
    case Packing::kBits2:
      return matmul_int<TinyCodes<2>>(panel, scratch);
    case Packing::kBits3:
      return matmul_int<TinyCodes<3>>(panel, scratch);
    case Packing::kCodebook:
      return matmul_codebook(panel, scratch);
  }
}

void matmul(const MatMul& args, int first, int end, uint8_t* scratch) {
  for (int index = first; index < end; ++index) matmul_panel(Panel(args, index), scratch);
}

}  // namespace

extern constinit const Kernels kKernels = {
    .lanes = kLanes,
    .panel_width = kPanelWidth,
    .matmul = matmul,
    .quantize_int8 = quantize_int8,
    .quantize_token = quantize_token,
#ifdef SLUICE_BF16_DOT
    .to_bf16 = to_bf16,
#endif
    .to_f16 = to_f16,
#ifdef SLUICE_INT16_DOT
    .to_int16 = to_int16,
#endif
    .paged_attention = paged_attention,
    .score_keys = score_keys,
    .merge_softmax = merge_softmax,
    .norm = norm,
    .rope = rope,
    .activate = activate,
    .glu = glu,
    .add = add,
    .scale = scale,
    .add_scaled = add_scaled,
    .exp = exp,
    .sum = sum,
    .causal_conv = causal_conv,
    .delta_step = delta_step,
    .scan_step = scan_step,
    .softmax_pool = softmax_pool,
};

}  // namespace sluice::cpu::SLUICE_ISA
