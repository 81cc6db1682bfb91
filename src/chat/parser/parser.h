// The one incremental parser: bytes of a model's output in, Events out.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "chat/parser/reading.h"

namespace sluice::chat {

class Parser {
 public:
  // The dialect must outlive the parser.
  Parser(const Dialect& dialect, const ParserSetup& setup);
  Parser(const Parser&) = delete;

  // Both append to `events`, and never a Finished. `cut_short` says that the model had not ended its turn.
  void push(std::string_view bytes, std::vector<Event>& events);
  void finish(bool cut_short, std::vector<Event>& events);

  bool in_reasoning() const { return reading_.in_reasoning; }
  bool has_answer() const { return reading_.output.has_answer(); }
  int finished_calls() const { return reading_.output.finished_calls(); }
  int recovered_calls() const { return reading_.recovered_calls; }
  // Each is given once, and only while it is still open. Its offset counts the prefill too.
  std::optional<Opening> take_opening() { return std::exchange(reading_.opening, std::nullopt); }

 private:
  Reading reading_;
  Task reader_;
};

}  // namespace sluice::chat
