// Products in which CuTe's layouts alone decide which lane holds what: c[16][16] += a[16][64] * b[16][64]'.
#include <cute/tensor.hpp>

using namespace cute;

// The operands go through shared memory in the order `Major`, and `Load` takes them into registers.
template <typename Instruction, typename Load, typename Major>
__device__ void check_product(const void* a, const void* b, void* c) {
  using Element = typename MMA_Traits<Instruction>::ValTypeA;
  using Sum = typename MMA_Traits<Instruction>::ValTypeC;
  constexpr auto kShape = Shape<_16, _64>{};
  __shared__ alignas(16) Element tiles[2][16 * 64];
  Tensor shared_a = make_tensor(make_smem_ptr(tiles[0]), kShape, Major{});
  Tensor shared_b = make_tensor(make_smem_ptr(tiles[1]), kShape, Major{});
  for (int i = threadIdx.x; i < 16 * 64; i += 32) {
    shared_a(i / 64, i % 64) = static_cast<const Element*>(a)[i];
    shared_b(i / 64, i % 64) = static_cast<const Element*>(b)[i];
  }
  __syncthreads();

  const auto mma = make_tiled_mma(Instruction{}, Layout<Shape<_1, _1, _1>>{}, Tile<_16, _16, _32>{});
  const auto thread = mma.get_slice(threadIdx.x);
  Tensor fragment_a = thread.partition_fragment_A(shared_a);
  Tensor fragment_b = thread.partition_fragment_B(shared_b);
  const auto load = [](auto tiled, auto& from, auto& to) {
    copy(tiled, tiled.get_slice(threadIdx.x).partition_S(from), tiled.get_slice(threadIdx.x).retile_D(to));
  };
  load(make_tiled_copy_A(Copy_Atom<Load, Element>{}, mma), shared_a, fragment_a);
  load(make_tiled_copy_B(Copy_Atom<Load, Element>{}, mma), shared_b, fragment_b);
  Tensor result = thread.partition_C(make_tensor(static_cast<Sum*>(c), Shape<_16, _16>{}, LayoutRight{}));
  Tensor sums = thread.make_fragment_C(result);
  copy(result, sums);
  gemm(mma, fragment_a, fragment_b, sums);
  copy(sums, result);
}

#define PRODUCT(name, ...)                                                 \
  extern "C" __global__ void name(const void* a, const void* b, void* c) { \
    check_product<__VA_ARGS__>(a, b, c);                                   \
  }

PRODUCT(bfloat16_x4, SM80_16x8x16_F32BF16BF16F32_TN, SM75_U32x4_LDSM_N, LayoutRight)
PRODUCT(bfloat16_x4_trans, SM80_16x8x16_F32BF16BF16F32_TN, SM75_U16x8_LDSM_T, LayoutLeft)
PRODUCT(bfloat16_k8, SM80_16x8x8_F32BF16BF16F32_TN, SM75_U32x1_LDSM_N, LayoutRight)
PRODUCT(float16_x2, SM80_16x8x16_F32F16F16F32_TN, SM75_U32x2_LDSM_N, LayoutRight)
PRODUCT(float16_x2_trans, SM80_16x8x16_F32F16F16F32_TN, SM75_U16x4_LDSM_T, LayoutLeft)
PRODUCT(float32_k8, SM80_16x8x8_F32TF32TF32F32_TN, DefaultCopy, LayoutRight)
PRODUCT(float32_k4, SM80_16x8x4_F32TF32TF32F32_TN, DefaultCopy, LayoutRight)
PRODUCT(int8_k32, SM80_16x8x32_S32S8S8S32_TN, SM75_U32x4_LDSM_N, LayoutRight)
PRODUCT(uint8_k16, SM80_16x8x16_S32U8U8S32_TN, DefaultCopy, LayoutRight)
PRODUCT(float8_k32, SM89_16x8x32_F32E4M3E4M3F32_TN, SM75_U32x4_LDSM_N, LayoutRight)
