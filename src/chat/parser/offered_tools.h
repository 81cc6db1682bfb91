// What the parser needs to know of a request's tools.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/schema.h"
#include "sluice/conversation.h"

namespace sluice::chat {

// The names of JSON types; the empty name stands for any.
using TypeNames = std::set<std::string, std::less<>>;

class OfferedTools {
 public:
  explicit OfferedTools(std::span<const Tool> tools);

  bool empty() const { return tools_.empty(); }
  bool has(std::string_view name) const { return tools_.contains(name); }
  bool any_begins_with(std::string_view start) const;
  // Empty for an undeclared key or tool.
  const TypeNames& types(std::string_view tool, std::string_view key);

 private:
  // Computed lazily, because this runs on the engine thread.
  struct Parameters {
    std::string unread_schema;
    json::value root;
    std::vector<json::value> objects;
    std::map<std::string, TypeNames, std::less<>> types;
  };

  std::map<std::string, Parameters, std::less<>> tools_;
};

}  // namespace sluice::chat
