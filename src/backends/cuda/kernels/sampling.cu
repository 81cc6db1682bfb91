// executor/sampler.h on the device: biases, penalties, the grammar's mask, the draw and the logprobs.
#include "backends/cuda/kernels/distribution.cuh"

namespace sluice::cuda {
namespace {

SLUICE_DEVICE uint64_t mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

SLUICE_DEVICE float bounded(float logit) { return clamp(logit, -1e30F, 1e30F); }

template <typename Change>
SLUICE_DEVICE void edit(float* logits, LogitEdit* edits, int count, Change change) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    LogitEdit& own = edits[i];
    own.old_logit = logits[own.token];
    logits[own.token] = change(own.old_logit, own.amount);
  }
  __syncthreads();
}

SLUICE_DEVICE void undo(float* logits, const LogitEdit* edits, int count) {
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) logits[edits[i].token] = edits[i].old_logit;
}

SLUICE_DEVICE int draw(const SampleTask& task, Distribution& distribution) {
  if (task.greedy) return index_of_ranked(distribution.next_best(distribution.max(), ~uint64_t{0}));
  const uint64_t stream = mix(mix(task.seed) + task.position);
  const auto uniform = [&](int attempt) {
    return static_cast<double>(mix(stream + attempt) >> 11) * 0x1p-53;
  };
  if (task.top_k == 0 && task.min_p_gap == -infinity() && task.top_p >= 1)
    return distribution.draw_from_all(task.temperature, uniform);

  float floor = distribution.max() + task.min_p_gap;
  if (task.top_k > 0) floor = fmaxf(floor, distribution.kth_largest(task.top_k));
  double mass = distribution.exponentiate(task.temperature, floor);
  const double nucleus = task.top_p * mass;
  for (int attempt = 0;; ++attempt) {
    const int token = distribution.inverse_cdf(mass * uniform(attempt));
    if (task.top_p >= 1 || distribution.logit(token) == distribution.max()) return token;
    mass = distribution.keep_likelier_than(token);
    if (mass < nucleus || mass == 0) return token;
  }
}

// Leaves the logits as they were. Gives -1 if they are not valid.
SLUICE_DEVICE int choose(const SampleParams& p, const SampleTask& task) {
  LogitEdit* biases = p.edits + task.first_edit;
  LogitEdit* penalties = biases + task.biases;
  LogitEdit* bans = penalties + task.penalties;
  edit(task.logits, biases, task.biases, [](float logit, float bias) { return bounded(logit + bias); });
  edit(task.logits, penalties, task.penalties, [&](float logit, float count) {
    logit = bounded(logit > 0 ? logit / task.repetition_penalty : logit * task.repetition_penalty);
    return bounded(count > 0 ? logit - (task.frequency_penalty * count + task.presence_penalty) : logit);
  });
  edit(task.logits, bans, task.bans, [](float, float) { return -infinity(); });

  Distribution distribution(task, p.masks + task.first_mask_word, task.mask_words);
  int token = -1;
#pragma unroll 1
  for (bool has_bans = task.bans > 0;; has_bans = false) {
    if (distribution.load()) token = draw(task, distribution);
    if (has_bans) undo(task.logits, bans, task.bans);
    // A grammar that is complete outranks min_tokens: nothing else could follow.
    if (!has_bans || distribution.max() != -infinity()) break;
  }
  undo(task.logits, penalties, task.penalties);
  undo(task.logits, biases, task.biases);
  return token;
}

SLUICE_DEVICE bool write_logprobs(const SampleTask& task, int token, SampleResult& result) {
  Distribution distribution(task, nullptr, 0);
  if (!distribution.load()) return false;
  const double total = distribution.exponentiate(1, -infinity());
  const int rank = distribution.count_above(distribution.logit(token)) + 1;
  const float floor = task.logprobs > 0 ? distribution.kth_largest(task.logprobs) : 0;
  int count = 0;
  for (uint64_t key = ~uint64_t{0}; count < task.logprobs && (key = distribution.next_best(floor, key)) != 0;
       ++count) {
    if (threadIdx.x != 0) continue;
    result.top_tokens[count] = index_of_ranked(key);
    result.top_logits[count] = distribution.logit(index_of_ranked(key));
  }
  if (threadIdx.x == 0) {
    result.rank = rank;
    result.logit = distribution.logit(token);
    result.highest = distribution.max();
    result.alternatives = count;
    result.total = total;
  }
  return true;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kSampleThreads) sample(const __grid_constant__ SampleParams p) {
  const SampleTask task = p.tasks[blockIdx.x];
  SampleResult& result = p.results[blockIdx.x];
  const int token = task.token >= 0 ? task.token : choose(p, task);
  const bool is_valid = token >= 0 && (task.logprobs < 0 || write_logprobs(task, token, result));
  if (threadIdx.x == 0) result.token = token, result.is_valid = is_valid;
}

extern "C" __global__ void __launch_bounds__(kSampledTokenThreads)
    copy_sampled_tokens(const __grid_constant__ SampledTokenParams p) {
  const int index = blockIdx.x * kSampledTokenThreads + threadIdx.x;
  if (index >= p.rows.size()) return;
  int& token = const_cast<Row&>(p.rows[index]).token;
  if (token >= 0) return;
  // Without a valid token the request fails, and its row may be any in the embedding table.
  const SampleResult& result = p.results[~token];
  token = result.is_valid ? result.token : 0;
}

}  // namespace sluice::cuda
