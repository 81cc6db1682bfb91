#include "api/chunks.h"

#include <algorithm>

namespace sluice::api {
namespace {

bool is_delta(std::string_view key) {
  return key == "content" || key == "reasoning" || key == "text" || key == "arguments";
}

void join(std::string_view key, json::value& whole, const json::value& part) {
  if (part.is_null()) return;
  if (whole.is_object() && part.is_object()) {
    for (const auto& member : part.get_object())
      join(member.key(), whole.get_object()[member.key()], member.value());
  } else if (whole.is_array() && part.is_array() && key != "prompt_token_ids") {
    json::array& items = whole.get_array();
    const bool has_index = key == "choices" || key == "tool_calls";
    for (const json::value& item : part.get_array()) {
      if (has_index && !items.empty() && items.back().at("index") == item.at("index")) {
        join({}, items.back(), item);
      } else {
        items.push_back(item);
      }
    }
  } else if (whole.is_string() && part.is_string() && is_delta(key)) {
    whole.get_string().append(part.get_string());
  } else {
    whole = part;
  }
}

}  // namespace

json::object joined_chunks(std::string_view events) {
  constexpr std::string_view kData = "data: ";
  json::value whole;
  while (!events.empty()) {
    const std::string_view line = events.substr(0, events.find('\n'));
    events.remove_prefix(std::min(events.size(), line.size() + 1));
    if (line.starts_with("data: {")) join({}, whole, parse_json(line.substr(kData.size()), "a chunk"));
  }
  return whole.is_null() ? json::object() : std::move(whole.get_object());
}

}  // namespace sluice::api
