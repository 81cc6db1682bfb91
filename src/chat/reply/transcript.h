// The Events of one reply, made from its bytes: through the parser or as plain text, up to a stop string.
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

class Transcript {
 public:
  // Without a parser, all bytes are text. `end_markers` end the turn as a stop token would.
  Transcript(std::unique_ptr<Parser> parser, std::string prefill, const std::vector<std::string>& end_markers,
             const ReplyOptions& options, bool parallel_calls);

  void parse(std::string_view bytes);
  // From here on nothing is parsed.
  void add_text(std::string_view bytes);
  void finish(bool cut_short);
  void heed_stop_strings(bool heed) { heeds_stop_strings_ = heed; }
  void heed_end_markers(bool heed) { heeds_end_markers_ = heed; }

  // Null once nothing is parsed.
  const Parser* parser() const { return verbatim_ ? nullptr : parser_.get(); }
  // The parser's opening, with all of its text as the prefix.
  std::optional<Opening> take_opening();

  bool ended() const { return ended_; }
  const std::optional<std::string>& stop_string() const { return stop_string_; }
  int finished_calls() const { return finished_calls_; }
  int recovered_calls() const { return parser_ ? parser_->recovered_calls() : 0; }
  std::vector<Event>& events() { return events_; }

 private:
  std::string before_end(std::string_view bytes);
  void pass_on(std::vector<Event>& parsed);
  void show(std::string_view text);
  void release_text();

  std::unique_ptr<Parser> parser_;
  std::string parsed_bytes_;
  text::StopStrings end_markers_;
  text::StopStrings stop_strings_;
  text::Utf8Stream utf8_;
  bool include_stop_string_;
  bool parallel_calls_;
  bool verbatim_;
  bool heeds_stop_strings_ = true;
  bool heeds_end_markers_ = true;
  bool ended_ = false;
  bool closed_ = false;  // to any further event
  std::optional<std::string> stop_string_;
  int finished_calls_ = 0;
  std::vector<Event> events_;
};

}  // namespace sluice::chat
