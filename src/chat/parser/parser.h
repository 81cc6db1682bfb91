// The reasoning parser and tool parser for every dialect. It is incremental, and serves both streaming and
// non-streaming requests: bytes of model output go in, and Events come out.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "chat/parser/state.h"

namespace sluice::chat {

class Parser {
 public:
  // The dialect must outlive the parser.
  Parser(const Dialect& dialect, const ParserSetup& setup);
  Parser(const Parser&) = delete;

  // Both append to `events`, but never a Finished. `truncated` means that the model had not ended its turn.
  void push(std::string_view bytes, std::vector<Event>& events);
  void finish(bool truncated, std::vector<Event>& events);

  bool in_reasoning() const { return state_.in_reasoning; }
  bool in_call() const { return state_.output.in_call(); }
  bool has_answer() const { return state_.output.has_answer(); }
  int finished_calls() const { return state_.output.finished_calls(); }
  int recovered_calls() const { return state_.recovered_calls; }
  // Returns each trigger once, while a grammar can still start there. Its offset includes the prefill.
  std::optional<GrammarTrigger> take_grammar_trigger() {
    return std::exchange(state_.grammar_trigger, std::nullopt);
  }

 private:
  ParserState state_;
  Task parser_;
};

}  // namespace sluice::chat
