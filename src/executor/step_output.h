// What the engine asks of a step's logits, and what comes back: tokens and logprobs, never a whole row.
#pragma once

#include <climits>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "executor/token_history.h"
#include "graph/inputs.h"
#include "sluice/sampling_params.h"

namespace sluice {

// What `logprob` holds depends on SamplingParams::logprobs_mode.
struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
  int rank = 0;  // 1 is the likeliest
};

struct PositionLogprobs {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;  // likeliest first
  std::vector<Token> sampling_mask;
  std::vector<float> listed_logprobs;  // of SampleRow::listed
};

// What it points to is needed only until ModelRunner::sample returns.
struct SampleRow {
  enum class Mode {
    kSample,  // all of `params` applies
    kDraft,   // only temperature, min_p, top_k and top_p apply, to the first `vocab_size` tokens
    kScore,   // gives the logprobs of `token`, with `params->prompt_logprobs` alternatives
  };

  Mode mode = Mode::kSample;
  int row = 0;       // index into StepInput::logit_rows
  int position = 0;  // of the token that is drawn
  const SamplingParams* params = nullptr;
  const TokenHistory* history = nullptr;
  std::span<const uint32_t>
      grammar_bitmask;  // bit `t % 32` of word `t / 32` allows token `t`; empty allows all
  // Changes the logits first, on some compute thread. A device has to copy such a row to the host.
  std::function<void(std::span<float>)> logits_processor;
  int vocab_size = INT_MAX;
  Token token = 0;
  std::span<const Token> listed;  // with kScore; a negative one scores minus infinity
};

struct Sample {
  Token token = 0;
  std::optional<PositionLogprobs> logprobs;
  std::optional<std::string> error;  // fails this row's request, and no other
};

// One for each SampleRow.
using StepOutput = std::vector<Sample>;

}  // namespace sluice
