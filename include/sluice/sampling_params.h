// How tokens are chosen, and when generation stops. The names are vLLM's.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace sluice {

// vLLM's `repetition_detection`; off while `max_pattern_size` is 0.
struct RepetitionDetection {
  int max_pattern_size = 0;
  int min_pattern_size = 0;
  int min_count = 0;
};

// Raw values are the model's own. Processed ones come after penalties, masks, temperature, min_p, top_k and
// top_p.
enum class LogprobsMode { kRawLogprobs, kRawLogits, kProcessedLogprobs, kProcessedLogits };

// An unset number takes the checkpoint's default. Where there is none, it leaves the distribution unchanged.
struct SamplingParams {
  std::optional<float> temperature;  // 0 is greedy
  std::optional<int> top_k;          // 0 keeps all
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<float> repetition_penalty;
  std::optional<uint64_t> seed;  // a draw depends on the seed and the position alone
  std::vector<std::pair<int32_t, float>> logit_bias;
  std::vector<std::string> stop;  // these apply to the answer's text, not to reasoning or tool calls
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;
  int min_tokens = 0;
  std::optional<int> max_tokens;  // lowered to the room that the prompt leaves; 0 only computes the prompt
  std::optional<int> logprobs;    // how many alternatives to give beside each sampled token; -1 gives all
  std::optional<int> prompt_logprobs;  // likewise, for each prompt token after the first
  RepetitionDetection repetition;
  std::vector<int32_t> allowed_token_ids;     // empty allows all
  std::vector<std::string> bad_words;         // a word's last token is banned after its others
  std::vector<int32_t> logprob_token_ids;     // the alternatives to give, in place of the likeliest
  std::optional<LogprobsMode> logprobs_mode;  // unset: that of ModelConfig
  bool return_sampling_mask =
      false;                     // fills ScoredPosition::sampling_mask, and needs a top_k or greedy sampling
  int prompt_logprob_start = 0;  // the prompt's tokens up to this position are not scored
  // Empty, or for each scored prompt token the ids for ScoredPosition::listed_logprobs. -1 is padding.
  std::vector<std::vector<int32_t>> prompt_logprob_token_ids;
};

struct BeamSearchParams {
  int beam_width = 1;
  int max_tokens = 16;
  bool ignore_eos = false;
  float length_penalty = 1;  // beams are ranked by their logprob over their length to this power
};

}  // namespace sluice
