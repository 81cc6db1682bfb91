// What the readers of one output share.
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
  bool hide_calls = false;  // tools were described, but none may be called
  bool starts_in_reasoning = false;
  std::string_view prefill;  // the part of this turn that the prompt already holds
};

// A place at which a grammar could take over. The text to give it is `prefix`, then the output from `offset`.
struct Opening {
  enum class Kind { kAnswer, kCall };
  Kind kind = Kind::kAnswer;
  std::string prefix;
  size_t offset = 0;
};

struct Reading {
  Reading(const Dialect& dialect, const ParserSetup& setup);

  // Takes the byte at the cursor as text.
  void pass(Channel channel, char byte);
  // `written` is the id that the model gave, if any.
  void start_call(std::string_view name, std::string_view written = {});

  const Dialect& dialect;
  OfferedTools tools;
  bool runs_python;  // the server does
  bool hide_calls;
  size_t prefill_size;
  Input input;
  Output output;
  bool in_reasoning;
  std::optional<Opening> opening;
  int recovered_calls = 0;
};

// Each reads a whole output.
Task read_turn(Reading& reading);
Task read_harmony(Reading& reading);

}  // namespace sluice::chat
