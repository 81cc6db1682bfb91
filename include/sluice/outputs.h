// The results of a GenerateRequest: piece by piece from a RequestStream, or whole.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "sluice/conversation.h"
#include "sluice/event.h"

namespace sluice {

// Tokens as the model saw or wrote them, markers included.
struct Transcript {
  std::string text;
  std::string harmony_messages;  // a JSON array for gpt-oss, else empty
};

struct RenderedPrompt {
  std::vector<int32_t> tokens;
  Transcript transcript;
};

struct TokenScore {
  int32_t token = 0;
  float logprob = 0;
  int rank = 0;
  std::string bytes;  // may be part of a character
};

struct ScoredPosition {
  TokenScore chosen;
  std::vector<TokenScore> top;         // likeliest first
  std::vector<int32_t> sampling_mask;  // the tokens that could have been drawn, ascending
  std::vector<float> listed_logprobs;  // of its row of prompt_logprob_token_ids
};

struct PromptResult {
  int cached_tokens = 0;
  // When asked for, one for each prompt token. Nothing predicts the first, so it has only its id and bytes,
  // as have those up to prompt_logprob_start.
  std::vector<ScoredPosition> scores;
  int cache_creation_tokens = 0;  // those computed, and added to the prefix cache as whole blocks
};

// A choice's times, in seconds.
struct RequestMetrics {
  double queue_time = 0;                     // from arrival to the start of work
  double prefill_time = 0;                   // from there to the first token
  double decode_time = 0;                    // from the first token to the end
  std::optional<double> first_content_time;  // in a stream, from the start of work to the answer's first text
};

// What one choice has added since its last output.
struct RequestOutput {
  int choice = 0;
  std::optional<PromptResult> prompt;  // in a choice's first output, unless it ended sooner
  int further_prompt_tokens = 0;       // of the turn that follows a hosted tool's result
  std::vector<int32_t> tokens;
  std::vector<ScoredPosition> scores;  // when asked for, one for each of `tokens`
  std::vector<Event> events;
  std::optional<Transcript> transcript;   // beside Finished
  std::optional<RequestMetrics> metrics;  // beside Finished
};

// One choice, whole.
struct CompletionOutput {
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;  // without any that was cut off
  std::vector<int32_t> token_ids;
  std::vector<ScoredPosition> logprobs;  // when asked for, one for each of `token_ids`
  FinishReason finish_reason = FinishReason::kStop;
  std::variant<std::monostate, std::string, int32_t> stop_reason;  // the request's stop string or token
  std::vector<int32_t> prompt_token_ids;
  std::vector<ScoredPosition> prompt_logprobs;  // as PromptResult has them
  int num_cached_tokens = 0;
  std::optional<double> cumulative_logprob;  // the sum of `logprobs`, if there are any
};

}  // namespace sluice
