// One request for output, as every API hands it to the service.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "conversation/conversation.h"

namespace sluice {

// What is left unset takes the checkpoint's default.
struct Sampling {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<float> repetition_penalty;
  std::optional<uint64_t> seed;
  std::vector<std::pair<int32_t, float>> logit_bias;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;
  int min_tokens = 0;
  std::optional<int> max_tokens;  // a ceiling: it is lowered to the room that the prompt leaves
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  RepetitionDetection repetition;
};

struct TextInput {
  std::string text;
  bool add_special_tokens = true;
};

using Input = std::variant<Conversation, TextInput, std::vector<int32_t>>;

struct Truncation {
  int tokens = 0;  // 0 keeps the whole prompt; -1 keeps as much as fits
  bool keep_start = false;
};

// Choice `i` continues input `i / n`.
struct Generation {
  std::vector<Input> inputs;
  int n = 1;
  Sampling sampling;
  OutputFormat format;
  Truncation truncation;
  std::string adapter;  // a LoRA adapter's name, or empty
  std::string cache_salt;
  int priority = 0;
  std::optional<int> max_tool_calls;  // of hosted tools
  std::optional<int> stream_interval;
  bool wants_transcript = false;  // fills the Transcript of each prompt and choice
};

}  // namespace sluice
