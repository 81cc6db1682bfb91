#include "chat/parser/offered_tools.h"

#include <utility>

#include "chat/schema.h"

namespace sluice::chat {

OfferedTools::OfferedTools(std::span<const Tool> tools) {
  for (const Tool& tool : tools) tools_.try_emplace(tool.name, Parameters{tool.parameters, {}});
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
  if (const auto root = parse_json(std::exchange(parameters.unread_schema, {}))) {
    for (const json::value& object : alternatives(*root, *root)) {
      const auto note = [&](std::string_view name, const json::value& schema) {
        for (const json::value& choice : alternatives(schema, *root)) {
          parameters.types[std::string(name)].emplace(string_member(choice, "type"));
        }
      };
      if (const json::object* properties = object_member(object, "properties")) {
        for (const auto& [name, schema] : *properties) note(name, schema);
      }
      if (const json::object* others = object_member(object, "additionalProperties")) note("", *others);
    }
  }
  auto types = parameters.types.find(key);
  if (types == parameters.types.end()) types = parameters.types.find("");
  return types == parameters.types.end() ? undeclared : types->second;
}

}  // namespace sluice::chat
