// executor/distribution.h for one block of threads. It does the same arithmetic in the same order, so the
// same logits, seed and position give the same token. Only sums of doubles are ordered differently, which
// moves a boundary between two tokens by about 1e-16.
#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/sampling.h"

namespace sluice::cuda {

// All threads call each method together, and all get its result.
class Distribution {
 public:
  // Tokens that `mask` forbids read as minus infinity.
  SLUICE_DEVICE Distribution(const SampleTask& task, const uint32_t* mask, int mask_words)
      : logits_(task.logits),
        size_(task.vocab_size),
        runs_(ceil_div(size_, kLogitRun)),
        mask_(mask),
        mask_words_(mask_words),
        running_(reinterpret_cast<double*>(dynamic_shared)),
        maxima_(reinterpret_cast<float*>(running_ + runs_)),
        sums_(maxima_ + runs_) {}

  // Reads the logits. False if some is NaN or plus infinity, or no token is possible.
  SLUICE_DEVICE bool load() {
    __syncthreads();
    float top = -infinity();
    for_each_run([&](int run) {
      float best = -infinity();
      for_each_logit(run, [&](float logit, int) { best = fmaxf(best, logit == logit ? logit : infinity()); });
      top = fmaxf(top, maxima_[run] = best);
    });
    max_ = block_reduce(top, -infinity(), [](float a, float b) { return fmaxf(a, b); });
    return fabsf(max_) != infinity();
  }

  SLUICE_DEVICE float max() const { return max_; }

  SLUICE_DEVICE float logit(int token) const {
    return token < size_ && (allowed(token / 32) >> token % 32 & 1) != 0 ? logits_[token] : -infinity();
  }

  // The best `ranked` key below `previous` among the possible tokens that reach `floor`, or 0.
  SLUICE_DEVICE uint64_t next_best(float floor, uint64_t previous) const {
    uint64_t best = 0;
    for_each_logit_from(fmaxf(floor, kLowest), [&](float logit, int token) {
      if (const uint64_t key = ranked(logit, token); key < previous && key > best) best = key;
    });
    return block_reduce(best, uint64_t{0}, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
  }

  SLUICE_DEVICE int count_above(float bound) const {
    int count = 0;
    for_each_logit_from(bound, [&](float logit, int) { count += logit > bound; });
    return block_sum(count);
  }

  // The logit of that rank, found bit by bit. While enough runs' maxima reach a bound, no logit need be read.
  SLUICE_DEVICE float kth_largest(int rank) const {
    const auto value_of = [](uint32_t key) {
      return __uint_as_float(key ^ (key >> 31 != 0 ? 0x80000000 : ~0U));
    };
    uint32_t key = 0;
#pragma unroll 1
    for (uint32_t bit = 0x80000000; bit != 0; bit >>= 1) {
      const float bound = value_of(::max(key | bit, sort_key(-infinity())));
      int count = 0;
      for_each_run([&](int run) { count += maxima_[run] >= bound; });
      count = block_sum(count);
      if (count > 0 && count < rank) {
        count = 0;
        for_each_logit_from(bound, [&](float, int) { ++count; });
        count = block_sum(count);
      }
      if (count >= rank) key |= bit;
    }
    return value_of(::max(key, sort_key(-infinity())));
  }

  // Gives each token the weight exp((logit - max) / temperature), or none below `floor`. Returns their sum.
  SLUICE_DEVICE double exponentiate(float temperature, float floor) {
    floor_ = fmaxf(fmaxf(floor, max_ + kNegligibleLogWeight * temperature), kLowest);
    scale_ = kLog2E / temperature;
    pivot_ = -1;
    return sum_weights(-infinity());
  }

  // Masks the tokens that are no likelier than this one. Returns the sum of the rest.
  SLUICE_DEVICE double keep_likelier_than(int token) {
    pivot_ = weight(logit(token));
    return sum_weights(logit(token));
  }

  // The token at which the running sum of weights passes `mass`, or else the last that has a weight.
  SLUICE_DEVICE int inverse_cdf(double mass) const {
    int chosen = 0;
    for_each_run([&](int run) {
      if (sums_[run] != 0 && (run == 0 || running_[run - 1] <= mass)) chosen = run;
    });
    chosen = block_reduce(chosen, 0, [](int a, int b) { return ::max(a, b); });
    int token = 0;
    if (threadIdx.x == 0) {
      double before = chosen == 0 ? 0 : running_[chosen - 1];
      for_each_logit(chosen, [&](float logit, int next) {
        if (const float own = weight(logit); own != 0 && before <= mass) token = next, before += own;
      });
    }
    return block_sum(token);
  }

  // Rejection sampling, which spares a full softmax. Each thread makes one of the host's attempts.
  template <typename Uniform>
  SLUICE_DEVICE int draw_from_all(float temperature, Uniform uniform) {
    const auto relative = [&](float below) {
      const float log_weight = below / temperature;
      return log_weight < kNegligibleLogWeight ? 0 : exp2_series(log_weight * kLog2E);
    };
    for_each_run([&](int run) { sums_[run] = relative(maxima_[run] - max_); });
    const double total = accumulate();
    constexpr uint64_t kRejected = ~uint64_t{0};
    for (int attempt = 2 * threadIdx.x;; attempt += 2 * blockDim.x) {
      const double mass = uniform(attempt) * total;
      int run = 0;
      for (int end = runs_; run < end;) {
        const int middle = (run + end) / 2;
        running_[middle] <= mass ? run = middle + 1 : end = middle;
      }
      const double which = uniform(attempt + 1) * kLogitRun;
      const int token = run * kLogitRun + static_cast<int>(which);
      const bool accepts = run < runs_ && sums_[run] != 0 &&
                           which - static_cast<int>(which) < relative(logit(token) - maxima_[run]);
      const uint64_t first = block_reduce(accepts ? static_cast<uint64_t>(attempt) << 32 | token : kRejected,
                                          kRejected, [](uint64_t a, uint64_t b) { return a < b ? a : b; });
      if (first != kRejected) return static_cast<int>(first);
    }
  }

 private:
  static constexpr float kNegligibleLogWeight = -32;
  static constexpr float kLowest = -3.402823466e38F;

  static SLUICE_DEVICE float exp2_series(float x) {
    constexpr float kRounder = 0x1.8p23F;
    const float shifted = x + kRounder;
    const float f = x - (shifted - kRounder);
    float power = f * 1.5403530e-4F + 1.3333558e-3F;
    power = power * f + 9.6181291e-3F;
    power = power * f + 5.5504109e-2F;
    power = power * f + 2.4022651e-1F;
    power = power * f + 6.9314718e-1F;
    power = power * f + 1.0F;
    return __uint_as_float(__float_as_uint(power) + (__float_as_uint(shifted) << 23));
  }

  SLUICE_DEVICE float weight(float logit) const {
    const float own = logit >= floor_ ? exp2_series((logit - max_) * scale_) : 0;
    return own > pivot_ ? own : 0;
  }

  SLUICE_DEVICE uint32_t allowed(int word) const { return word < mask_words_ ? mask_[word] : ~0U; }

  template <typename Visit>
  SLUICE_DEVICE void for_each_run(Visit visit) const {
    for (int run = threadIdx.x; run < runs_; run += blockDim.x) visit(run);
  }

  // Calls visit(four logits, the first one's token), in order.
  template <typename Visit>
  SLUICE_DEVICE void for_each_four(int run, Visit visit) const {
#pragma unroll 1
    for (int first = run * kLogitRun; first < ::min(size_, (run + 1) * kLogitRun); first += 32) {
      const uint32_t bits = allowed(first / 32) & (size_ - first >= 32 ? ~0U : (1U << (size_ - first)) - 1);
      float4 loaded[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        loaded[i] = first + 4 * i < size_ ? reinterpret_cast<const float4*>(logits_ + first)[i] : float4{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto masked = [&](float logit, int lane) {
          return (bits >> (4 * i + lane) & 1) != 0 ? logit : -infinity();
        };
        const float4 v = loaded[i];
        visit(float4{masked(v.x, 0), masked(v.y, 1), masked(v.z, 2), masked(v.w, 3)}, first + 4 * i);
      }
    }
  }

  template <typename Visit>
  SLUICE_DEVICE void for_each_logit(int run, Visit visit) const {
    for_each_four(run, [&](float4 v, int token) {
      visit(v.x, token), visit(v.y, token + 1), visit(v.z, token + 2), visit(v.w, token + 3);
    });
  }

  template <typename Visit>
  SLUICE_DEVICE void for_each_logit_from(float floor, Visit visit) const {
    for_each_run([&](int run) {
      if (maxima_[run] < floor) return;
      for_each_logit(run, [&](float logit, int token) {
        if (logit >= floor) visit(logit, token);
      });
    });
  }

  // Of the runs that have a logit above `bound`.
  SLUICE_DEVICE double sum_weights(float bound) {
    __syncthreads();
    for_each_run([&](int run) {
      float4 sum{};
      if (maxima_[run] >= floor_ && maxima_[run] > bound) {
        for_each_four(run, [&](float4 v, int) {
          sum = each([&](float total, float logit) { return total + weight(logit); }, sum, v);
        });
      }
      sums_[run] = (sum.x + sum.y) + (sum.z + sum.w);
    });
    return accumulate();
  }

  // Makes `running_` the running sum of `sums_`, and returns its end.
  SLUICE_DEVICE double accumulate() {
    __shared__ double of_warps[kWarpSize];
    const int share = ceil_div(runs_, blockDim.x);
    const int first = threadIdx.x * share, end = ::min(first + share, runs_);
    __syncthreads();
    double through = 0;
    for (int run = first; run < end; ++run) through += sums_[run];
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const double other = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += other;
    }
    if (lane_index() == kWarpSize - 1) of_warps[warp_index()] = through;
    const double previous = __shfl_up_sync(kAllLanes, through, 1);
    __syncthreads();
    double sum = 0;
    for (int warp = 0; warp < warp_index(); ++warp) sum += of_warps[warp];
    if (lane_index() > 0) sum += previous;
    for (int run = first; run < end; ++run) running_[run] = sum += sums_[run];
    __syncthreads();
    return running_[runs_ - 1];
  }

  const float* logits_;
  const int size_;
  const int runs_;
  const uint32_t* mask_;
  const int mask_words_;
  double* running_;
  float* maxima_;
  float* sums_;
  float max_;
  float floor_;
  float scale_;
  float pivot_;
};

}  // namespace sluice::cuda
