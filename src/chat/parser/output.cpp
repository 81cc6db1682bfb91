#include "chat/parser/output.h"

#include <algorithm>
#include <utility>

#include "chat/white_space.h"

namespace sluice::chat {
namespace {

// The white space to keep when a marker between two texts is removed.
std::string_view separating_space(std::string_view before, std::string_view after) {
  const std::string_view on_the_line = before.substr(0, before.find_last_not_of("\r\n") + 1);
  return !on_the_line.empty() ? on_the_line : !before.empty() ? before : after;
}

// The white space to keep between a marker and the first text: only that line's indentation.
std::string_view indentation(std::string_view space) {
  const size_t line_feed = space.rfind('\n');
  if (line_feed == std::string_view::npos || space.substr(line_feed + 1) == " ") return {};
  return space.substr(line_feed + 1);
}

}  // namespace

void Output::text(Channel channel, char byte) {
  ChannelState& state = channels_[static_cast<int>(channel)];
  if (is_space(byte)) {
    state.space += byte;
    return;
  }
  if (!state.space_before) {
    write(channel, state.space);
  } else {
    write(channel,
          state.begun ? separating_space(*state.space_before, state.space) : indentation(state.space));
  }
  state.space.clear();
  state.space_before.reset();
  state.begun = true;
  write(channel, {&byte, 1});
}

void Output::marker() {
  for (ChannelState& state : channels_) {
    if (!state.space_before) state.space_before = std::move(state.space);
    state.space.clear();
  }
}

void Output::prompt_text(Channel channel, char byte) {
  if (is_space(byte)) return;
  ChannelState& state = channels_[static_cast<int>(channel)];
  state.space_before.reset();
  state.begun = true;
}

void Output::write(Channel channel, std::string_view bytes) {
  if (channel != unsent_channel_) send_text();
  unsent_channel_ = channel;
  channels_[static_cast<int>(channel)].utf8.push(bytes, unsent_);
}

void Output::send_text() {
  if (unsent_.empty()) return;
  if (unsent_channel_ == Channel::kAnswer) {
    events_.emplace_back(TextDelta{std::exchange(unsent_, {})});
  } else {
    events_.emplace_back(ReasoningDelta{std::exchange(unsent_, {})});
  }
}

void Output::send_arguments() {
  if (!in_call_) return;
  std::string text;
  arguments_utf8_.push(arguments_, text);
  arguments_.clear();
  if (!text.empty()) events_.emplace_back(CallArguments{std::move(text)});
}

void Output::start_call(std::string id, std::string_view name) {
  marker();
  send_text();
  events_.emplace_back(CallStart{std::move(id), text::to_valid_utf8(name)});
  in_call_ = true;
}

void Output::end_call() {
  arguments_ += '}';
  leave_call();
  events_.emplace_back(CallEnd{});
  ++finished_calls_;
}

void Output::leave_call() {
  send_arguments();
  arguments_.clear();
  arguments_utf8_ = {};
  in_call_ = false;
}

void Output::end() {
  ChannelState& answer = channels_[static_cast<int>(Channel::kAnswer)];
  if (!answer.space_before) write(Channel::kAnswer, answer.space);
  for (const Channel channel : {Channel::kReasoning, Channel::kAnswer}) {
    write(channel, {});
    channels_[static_cast<int>(channel)].utf8.flush(unsent_);
  }
}

void Output::take(std::vector<Event>& events) {
  send_text();
  send_arguments();
  std::ranges::move(events_, std::back_inserter(events));
  events_.clear();
}

}  // namespace sluice::chat
