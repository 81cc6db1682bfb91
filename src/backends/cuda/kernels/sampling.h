// The parameters of the sampler's kernel.
#pragma once

#include "backends/cuda/kernels/step.h"

namespace sluice::cuda {

inline constexpr int kSampleThreads = 512;
inline constexpr int kMaxDeviceLogprobs = 32;
// The logits are summarised in runs of this many, as in executor/distribution.h, which fixes the order of
// sums.
inline constexpr int kLogitRun = 64;
inline constexpr int kSharedBytesPerRun = 16;

// A change to one logit. The kernel keeps the old logit here, and puts it back for the logprobs.
struct LogitEdit {
  int token;
  float amount;  // a bias, or how often the token was generated
  float old_logit;
};

struct SampleTask {
  float* logits = nullptr;
  int vocab_size = 0;
  int token = -1;  // if given, nothing is drawn

  // Three lists that follow each other in SampleParams::edits. None has a token twice.
  int first_edit = 0;
  int biases = 0;
  int penalties = 0;
  int bans = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int first_mask_word = 0;
  int mask_words = 0;

  bool greedy = false;
  float temperature = 1;
  int top_k = 0;  // 0 keeps all
  float top_p = 1;
  float min_p_gap = 0;  // temperature * log(min_p)
  int position = 0;
  uint64_t seed = 0;
  int logprobs = -1;  // how many alternatives; negative for no logprobs at all
};

struct SampleResult {
  bool is_valid;  // some token is possible, and no logit is NaN or plus infinity
  int token;
  int rank;
  float logit;
  float highest;
  int alternatives;
  double total;  // of exp(logit - highest)
  int top_tokens[kMaxDeviceLogprobs];
  float top_logits[kMaxDeviceLogprobs];
};

// A block for each task.
struct SampleParams {
  const SampleTask* tasks = nullptr;
  LogitEdit* edits = nullptr;
  const uint32_t* masks = nullptr;
  SampleResult* results = nullptr;
};

// Gives the rows of the next step the tokens that the host has not seen yet.
struct SampledTokenParams {
  StepList<Row> rows;
  const SampleResult* results = nullptr;
};
inline constexpr int kSampledTokenThreads = 256;

}  // namespace sluice::cuda
