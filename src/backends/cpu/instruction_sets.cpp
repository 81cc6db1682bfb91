#include "backends/cpu/instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace sluice::cpu {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

std::vector<InstructionSet> known_instruction_sets() {
  InstructionSet avx512_bf16{"avx512_bf16"};
  InstructionSet avx512{"avx512"};
  InstructionSet avx_vnni{"avx_vnni"};
  InstructionSet avx2{"avx2"};
  InstructionSet neon{"neon"};
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) avx2.kernels = &avx2::kKernels;
  // Not every compiler's __builtin_cpu_supports knows this one.
  unsigned features = 0;
  unsigned unused = 0;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (avx2.kernels != nullptr && (features & bit_AVXVNNI) != 0) avx_vnni.kernels = &avx_vnni::kKernels;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    avx512.kernels = &avx512::kKernels;
    if (__builtin_cpu_supports("avx512bf16")) avx512_bf16.kernels = &avx512_bf16::kKernels;
  }
#elif defined(__aarch64__) && defined(__linux__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) neon.kernels = &neon::kKernels;
#endif
  return {avx512_bf16, avx512, avx_vnni, avx2, neon, {"portable", &portable::kKernels}};
}

}  // namespace sluice::cpu
