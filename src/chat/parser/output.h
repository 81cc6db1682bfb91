// Turns what the parsers find into Events.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/event.h"
#include "text/utf8.h"

namespace sluice::chat {

enum class Channel { kAnswer, kReasoning };

class Output {
 public:
  // White space next to a marker is dropped, unless it is needed to separate text on both sides.
  void text(Channel channel, char byte);
  void marker();
  // A byte of the prefill. It is not emitted, but later text continues it.
  void prompt_text(Channel channel, char byte);
  bool has_answer() const { return channels_[0].begun; }

  // The current tool call's arguments, as JSON without the closing brace. The brace is sent only by
  // `end_call`, so that a client can never run a truncated call.
  std::string& arguments() { return arguments_; }
  void start_call(std::string id, std::string_view name);
  bool in_call() const { return in_call_; }
  void end_call();
  // Forgets a call that was not started, or leaves a started one unfinished.
  void leave_call();
  int finished_calls() const { return finished_calls_; }

  void end();
  // Appends the events so far to `events`.
  void take(std::vector<Event>& events);

 private:
  struct ChannelState {
    text::Utf8Stream utf8;
    std::string space;                        // held back since the last visible byte
    std::optional<std::string> space_before;  // what was held at the first marker since that byte
    bool begun = false;
  };

  void write(Channel channel, std::string_view bytes);
  void send_text();
  void send_arguments();

  ChannelState channels_[2];
  Channel unsent_channel_ = Channel::kAnswer;
  std::string unsent_;
  std::string arguments_;
  text::Utf8Stream arguments_utf8_;
  bool in_call_ = false;
  int finished_calls_ = 0;
  std::vector<Event> events_;
};

}  // namespace sluice::chat
