// A reply as the tests compare it.
#pragma once

#include <gmock/gmock.h>

#include <boost/json/serialize.hpp>

#include "chat/parse.h"
#include "chat/schema.h"
#include "text/utf8.h"

namespace sluice::chat {

inline json::value turn(std::string_view reasoning, std::string_view content, std::string_view calls = "[]") {
  return json::object{
      {"reasoning", reasoning}, {"content", content}, {"tool_calls", parse_json(calls).value()}};
}

// Accumulates the events into a turn, and checks the invariants of every event stream.
inline json::value accumulate_turn(const std::vector<Event>& events) {
  bool in_call = false;
  for (const Event& event : events) {
    EXPECT_EQ(std::holds_alternative<Finished>(event), &event == &events.back());
    const bool is_of_call =
        std::holds_alternative<CallArguments>(event) || std::holds_alternative<CallEnd>(event);
    EXPECT_TRUE(in_call || !is_of_call);
    in_call = std::holds_alternative<CallStart>(event) || std::holds_alternative<CallArguments>(event);
    std::visit(
        [](const auto& delta) {
          if constexpr (requires { delta.text; })
            EXPECT_TRUE(!delta.text.empty() && delta.text == text::to_valid_utf8(delta.text));
        },
        event);
  }
  const std::string summary = summarize(events);
  const std::optional<json::value> value = parse_json(summary);
  EXPECT_TRUE(value) << summary;
  return value.value_or(nullptr);
}

}  // namespace sluice::chat
