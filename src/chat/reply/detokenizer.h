// The incremental detokenizer of one reply: turns token bytes into Events, through the reasoning and tool
// parser or as plain text, and checks stop strings.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/parser/parser.h"
#include "chat/reply.h"
#include "text/stop_strings.h"
#include "text/utf8.h"

namespace sluice::chat {

class Detokenizer {
 public:
  // Without a parser, all bytes are text. `end_markers` end the turn as a stop token would.
  Detokenizer(std::unique_ptr<Parser> parser, std::string prefill,
              const std::vector<std::string>& end_markers, const ReplyOptions& options, bool parallel_calls);

  void parse(std::string_view bytes);
  // Emits `bytes` as plain text, and disables the parser for the rest of the reply.
  void add_text(std::string_view bytes);
  // For a special token that is left out of the output, and is about to be given only so that a stop string
  // can match it.
  void hide_next(std::string_view token_text) { hidden_.push_back(token_text); }
  void finish(bool truncated);
  void enable_stop_strings(bool enabled) { stop_strings_enabled_ = enabled; }
  void enable_end_markers(bool enabled) { end_markers_enabled_ = enabled; }

  // Null if the parser is absent or disabled.
  const Parser* parser() const { return verbatim_ ? nullptr : parser_.get(); }
  // The parser's pending trigger, with all the text generated since it appended to `prefix`.
  std::optional<GrammarTrigger> take_grammar_trigger();

  bool ended() const { return ended_; }
  const std::optional<std::string>& stop_string() const { return stop_string_; }
  int finished_calls() const { return finished_calls_; }
  int recovered_calls() const { return parser_ ? parser_->recovered_calls() : 0; }
  std::vector<Event>& events() { return events_; }

 private:
  std::string before_end(std::string_view bytes);
  void emit_parsed(std::vector<Event>& parsed);
  void emit_text(std::string_view text);
  void release_text();
  void remove_hidden(std::string& text);

  std::unique_ptr<Parser> parser_;
  std::string parsed_bytes_;
  text::StopStrings end_markers_;
  text::StopStrings stop_strings_;
  std::vector<std::string_view> hidden_;  // in order, and not yet released
  text::Utf8Stream utf8_;
  bool include_stop_string_;
  bool parallel_calls_;
  bool verbatim_;
  bool stop_strings_enabled_ = true;
  bool end_markers_enabled_ = true;
  bool ended_ = false;
  bool closed_ = false;  // no further events are emitted
  std::optional<std::string> stop_string_;
  int finished_calls_ = 0;
  std::vector<Event> events_;
};

}  // namespace sluice::chat
