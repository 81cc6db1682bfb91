// Kernels for the emulator's own tests, in tests/e2e/test_emulator_*.py.
#include <cassert>
#include <cstdint>

constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ int global_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

// The faults that `product` can be told to have.
enum Fault { kNone, kNoBarrierAfterWait, kNoBarrierBeforeReuse, kOneWaitTooFew, kNoSwizzle };

// c[64][8] = a[64][depth] * b[8][depth]', in bf16, by four warps with two stages of 64 columns.
extern "C" __global__ void product(const uint16_t* a, const uint16_t* b, float* c, int depth, Fault fault) {
  __shared__ uint4 tiles[2][72][8];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const auto address = [&](int step, int row, int chunk) {
    const int column = fault == kNoSwizzle ? chunk : chunk ^ row % 8;
    return static_cast<uint32_t>(__cvta_generic_to_shared(&tiles[step % 2][row][column]));
  };
  const auto fetch = [&](int step) {
    for (int i = threadIdx.x; i < 72 * 8 && step * 64 < depth; i += 128) {
      const int row = i / 8;
      const uint16_t* source = (row < 64 ? a + row * depth : b + (row - 64) * depth) + step * 64 + i % 8 * 8;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(step, row, i % 8)), "l"(source));
    }
    asm volatile("cp.async.commit_group;");
  };

  float sums[4] = {};
  fetch(0);
  for (int step = 0; step * 64 < depth; ++step) {
    fetch(step + 1);
    if (fault == kOneWaitTooFew) {
      asm volatile("cp.async.wait_group 2;");
    } else {
      asm volatile("cp.async.wait_group 1;");
    }
    if (fault != kNoBarrierAfterWait) __syncthreads();
    for (int chunk = 0; chunk < 8; chunk += 2) {
      uint32_t x[4], y[2];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(address(step, warp * 16 + lane % 16, chunk + lane / 16)));
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                   : "=r"(y[0]), "=r"(y[1])
                   : "r"(address(step, 64 + lane % 8, chunk + lane / 8 % 2)));
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
    }
    if (fault != kNoBarrierBeforeReuse) __syncthreads();
  }
  for (int i = 0; i < 4; ++i) c[(warp * 16 + lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[i];
}

// libdevice's functions are long runs of bit tricks, directed roundings, tables and local memory.
extern "C" __global__ void library(const float* x, float* floats, double* doubles) {
  const int i = global_thread();
  const float a = x[i];
  const double d = a;
  const float some[] = {expf(a),  logf(a), sinf(a),       cosf(a * 65536),
                        tanhf(a), erff(a), powf(a, 1.5F), log1pf(a)};
  const double others[] = {exp(d), log(d), sin(d * 0x1p40), pow(d, 1.5)};
  for (int j = 0; j < 8; ++j) floats[i * 8 + j] = some[j];
  for (int j = 0; j < 4; ++j) doubles[i * 4 + j] = others[j];
}

__constant__ int kPrimes[] = {2, 3, 5, 7, 11};

struct Walk {
  int steps;
  int sum;
};

__device__ __noinline__ Walk collatz(int n, const int* weights) {
  Walk walk = {};
  for (; n != 1; n = n % 2 ? 3 * n + 1 : n / 2) walk.sum += weights[walk.steps++ % 5];
  return walk;
}

// Lanes leave a loop at different times, in a call that reads constant, shared or local memory by lane.
extern "C" __global__ void diverge(int* out) {
  __shared__ int shared[5];
  int local[5];
  const int i = global_thread();
  for (int j = 0; j < 5; ++j) local[j] = i + j;
  if (threadIdx.x < 5) shared[threadIdx.x] = -static_cast<int>(threadIdx.x);
  __syncthreads();
  const Walk walk = collatz(i + 1, i % 3 == 0 ? kPrimes : i % 3 == 1 ? shared : local);
  out[i * 3] = walk.sum;
  out[i * 3 + 1] = __activemask();
  out[i * 3 + 2] = __reduce_add_sync(kAllLanes, walk.steps);
}

extern "C" __global__ void collectives(const int* x, int* out) {
  const int value = x[threadIdx.x];
  const unsigned half = threadIdx.x % 32 < 16 ? 0xFFFF : 0xFFFF0000;
  const int results[] = {__shfl_up_sync(kAllLanes, value, 3),
                         __shfl_down_sync(kAllLanes, value, 3, 8),
                         __shfl_xor_sync(kAllLanes, value, 5),
                         __shfl_sync(kAllLanes, value, 18, 16),
                         static_cast<int>(__ballot_sync(half, value > 0)),
                         __any_sync(half, value == 4),
                         __all_sync(half, value != 4),
                         static_cast<int>(__match_any_sync(kAllLanes, value)),
                         __reduce_min_sync(half, value),
                         __syncthreads_count(value > 0),
                         __syncthreads_and(value < 4),
                         __syncthreads_or(value == 4)};
  for (int j = 0; j < 12; ++j) out[threadIdx.x * 12 + j] = results[j];
}

extern "C" __global__ void atomics(const int* x, int* out) {
  __shared__ int sum;
  const int value = x[global_thread()];
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();
  atomicAdd(&sum, value);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(out, sum);
  atomicMin(out + 1, value);
  atomicMax(reinterpret_cast<unsigned*>(out + 2), value);
  atomicXor(out + 3, value);
  atomicInc(reinterpret_cast<unsigned*>(out + 4), 99);
  for (int seen = 0, wanted = -1; seen != wanted;) {
    wanted = seen;
    seen = atomicCAS(out + 5, wanted, wanted + 2);
  }
}

// Each warp waits for the one before it.
extern "C" __global__ void relay(int* out) {
  __shared__ volatile int turn;
  if (threadIdx.x == 0) turn = 0;
  __syncthreads();
  while (turn != threadIdx.x / 32) {
  }
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    *out = *out * 10 + turn + 1;
    turn = turn + 1;
  }
}

extern "C" __global__ void arrival_order(int* next, int* order) {
  if (threadIdx.x % 32 == 0) order[atomicAdd(next, 1)] = global_thread() / 32;
}

// The block that ends last adds up what all of them wrote.
extern "C" __global__ void sum_of_blocks(volatile float* parts, unsigned* arrivals, float* out, bool fences) {
  parts[blockIdx.x] = blockIdx.x;
  if (fences) __threadfence();
  if (atomicInc(arrivals, gridDim.x) + 1 < gridDim.x) return;
  for (int i = 0; i < gridDim.x; ++i) *out += parts[i];
}

extern "C" __global__ void add(float* out, const float* in, int stride, float addend) {
  out[global_thread()] = in[global_thread() * stride] + addend;
}

extern "C" __global__ __launch_bounds__(512) void read_shared(float* out, int index) {
  extern __shared__ float values[];
  *out = values[index];
}

extern "C" __global__ void barrier_in_branches(int* out) {
  if (threadIdx.x % 2 == 0) {
    asm volatile("bar.sync 0; // even");
    out[0] = 1;
  } else {
    out[1] = 1;
    asm volatile("bar.sync 1; // odd");
  }
}

extern "C" __global__ void shuffle_from_absent_lane(float* out) {
  if (threadIdx.x < 16) out[threadIdx.x] = __shfl_down_sync(0xFFFF, 1.0F, 8);
}

extern "C" __global__ void wait_for_flag(const volatile int* flag) {
  while (*flag == 0) {
  }
}

extern "C" __global__ void expect_positive(int value) { assert(value > 0); }
