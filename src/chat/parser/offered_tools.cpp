#include "chat/parser/offered_tools.h"

#include <boost/json/serialize.hpp>
#include <utility>

namespace sluice::chat {
namespace {

// The limit on distinct schemas considered for one argument, across the tool schema's alternatives.
constexpr size_t kMaxSchemas = 64;

}  // namespace

OfferedTools::OfferedTools(std::span<const Tool> tools) {
  for (const Tool& tool : tools) tools_.try_emplace(tool.name, Parameters{tool.parameters});
}

bool OfferedTools::any_begins_with(std::string_view start) const {
  const auto next = tools_.lower_bound(start);
  return next != tools_.end() && next->first.starts_with(start);
}

const TypeNames& OfferedTools::types(std::string_view tool, std::string_view key) {
  static const TypeNames undeclared;
  const auto found = tools_.find(tool);
  if (found == tools_.end()) return undeclared;
  Parameters& parameters = found->second;
  if (auto root = parse_json(std::exchange(parameters.unread_schema, {}))) {
    parameters.root = std::move(*root);
    parameters.objects = alternatives(parameters.root, parameters.root);
  }
  const auto [entry, is_new] = parameters.types.try_emplace(std::string(key));
  TypeNames& types = entry->second;
  if (!is_new) return types;
  std::set<std::string> seen;
  const auto note = [&](const json::value* schema) {
    if (schema == nullptr || seen.size() >= kMaxSchemas || !seen.insert(json::serialize(*schema)).second)
      return;
    for (const json::value& choice : alternatives(*schema, parameters.root))
      types.emplace(string_member(choice, "type"));
  };
  for (const json::value& object : parameters.objects) {
    if (const json::object* properties = object_member(object, "properties"))
      note(properties->if_contains(key));
  }
  if (!types.empty()) return types;
  for (const json::value& object : parameters.objects) {
    if (object_member(object, "additionalProperties") != nullptr)
      note(member(object, "additionalProperties"));
  }
  return types;
}

}  // namespace sluice::chat
