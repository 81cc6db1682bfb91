#include "api/input_items.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace sluice::api {
namespace {

constexpr int kDefaultPageSize = 20;
constexpr int kMaxPageSize = 100;

void fill(json::object& object, std::string_view key, json::value fallback) {
  if (json::value& value = object[key]; value.is_null()) value = std::move(fallback);
}

json::array full_content(json::value content, bool is_assistant) {
  json::array given;
  if (content.is_array()) {
    given = std::move(content.get_array());
  } else {
    given.push_back(std::move(content));
  }
  json::array parts;
  for (json::value& value : given) {
    if (value.is_null()) continue;
    json::object part = value.is_object() ? std::move(value.get_object()) : json::object{{"text", value}};
    if (part.contains("text")) part["type"] = is_assistant ? "output_text" : "input_text";
    if (part["type"] == "output_text") fill(part, "annotations", json::array());
    if (part["type"] == "input_image") fill(part, "detail", "auto");
    parts.push_back(std::move(part));
  }
  return parts;
}

// A request may give an item in a short form, but a listed one has every member.
json::object full_item(json::object item) {
  if (item["type"].is_null() || item["type"] == "") item["type"] = "message";
  fill(item, "status", "completed");
  if (item["type"] == "reasoning") fill(item, "summary", json::array());
  if (item["type"] == "message") {
    const bool is_assistant = item["role"] == "assistant";
    json::value& content = item["content"];
    content = full_content(std::move(content), is_assistant);
  }
  return item;
}

// Pagination is by id, so a duplicate id would make a client loop forever.
void give_unique_ids(json::array& items, std::string_view response_id) {
  std::set<std::string> taken;
  for (size_t index = 0; index < items.size(); ++index) {
    json::value& id = items[index].as_object()["id"];
    if (id.is_string() && !id.get_string().empty() && taken.emplace(id.get_string()).second) continue;
    id = fmt::format("in_{}_{}", response_id.substr(response_id.find('_') + 1), index);
  }
}

}  // namespace

json::object input_item_page(std::string_view response_id, std::string_view input, const Query& query) {
  const int limit = query.integer("limit", 1, kMaxPageSize).value_or(kDefaultPageSize);
  json::array items = std::move(parse_json(input, "a stored input").as_array());
  give_unique_ids(items, response_id);
  if (query["order"].one_of({"asc", "desc"}) != "asc") std::reverse(items.begin(), items.end());

  json::value* next = items.begin();
  if (const Field after = query["after"]) {
    next = std::find_if(next, items.end(),
                        [&](const json::value& item) { return item.at("id") == after.value(); });
    if (next == items.end()) after.refuse("the id of one of the response's input items");
    ++next;
  }
  json::array page;
  for (; next != items.end() && std::ssize(page) < limit; ++next)
    page.push_back(full_item(std::move(next->get_object())));
  json::object reply{{"object", "list"},
                     {"first_id", page.empty() ? json::value("") : page.front().at("id")},
                     {"last_id", page.empty() ? json::value("") : page.back().at("id")},
                     {"has_more", next != items.end()}};
  reply["data"] = std::move(page);
  return reply;
}

}  // namespace sluice::api
