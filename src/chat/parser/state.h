// The state shared by the parsers of one output.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "chat/dialects/dialect.h"
#include "chat/parser/input.h"
#include "chat/parser/offered_tools.h"
#include "chat/parser/output.h"

namespace sluice::chat {

struct ParserSetup {
  std::span<const Tool> tools;
  bool hide_calls = false;  // `tool_choice: "none"`: tools are in the prompt, but may not be called
  bool starts_in_reasoning = false;
  std::string_view prefill;  // the part of this turn that the prompt already holds
};

// A point in the output where a lazy grammar can start. The grammar must first be fed `prefix`, then the
// output from `offset`.
struct GrammarTrigger {
  enum class Kind { kAnswer, kCall };
  Kind kind = Kind::kAnswer;
  std::string prefix;
  size_t offset = 0;
};

struct ParserState {
  ParserState(const Dialect& dialect, const ParserSetup& setup);

  // Consumes the byte at the cursor as text.
  void pass(Channel channel, char byte);
  // `written` is the id that the model gave, if any.
  void start_call(std::string_view name, std::string_view written = {});

  const Dialect& dialect;
  OfferedTools tools;
  bool runs_python;  // the server hosts the `python` tool
  bool hide_calls;
  size_t prefill_size;
  Input input;
  Output output;
  bool in_reasoning;
  std::optional<GrammarTrigger> grammar_trigger;
  int recovered_calls = 0;
};

// Each parses a whole output.
Task parse_turn(ParserState& state);
Task parse_harmony(ParserState& state);

}  // namespace sluice::chat
