// What a model's output means, piece by piece. Every reply, streamed or whole, is written from these.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

namespace sluice {

// Text in events is whole UTF-8 characters, and never empty.
struct ReasoningDelta {
  std::string text;
};

struct TextDelta {
  std::string text;
};

// Calls never overlap. A call that was cut off has no CallEnd.
struct CallStart {
  std::string id;
  std::string name;
};

// The pieces of a finished call join to one JSON object.
struct CallArguments {
  std::string text;
};

// What a tool that this server ran gave back.
struct CallResult {
  std::string text;
  bool failed = false;
};

struct CallEnd {
  std::optional<CallResult> result;
};

enum class FinishReason { kStop, kToolCalls, kLength, kRepetition, kCancelled, kFailed };

// Why the server closed a reasoning block that the model had left open.
enum class ReasoningCut { kNone, kBudget, kLoop, kRoom };

// Always the last event of a choice.
struct Finished {
  FinishReason reason = FinishReason::kStop;
  std::variant<std::monostate, std::string, int32_t> stop_reason;  // the client's stop string or token
  ReasoningCut reasoning_cut = ReasoningCut::kNone;
  int reasoning_tokens = 0;
  std::string error;            // with kFailed
  bool grammar_failed = false;  // the failure is the request's fault, and would come again
  int recovered_calls = 0;      // tool calls that were parsed although slightly malformed
};

using Event = std::variant<ReasoningDelta, TextDelta, CallStart, CallArguments, CallEnd, Finished>;

}  // namespace sluice
