#include "chat/schema.h"

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <charconv>

namespace sluice::chat {
namespace {

// On a conflict `from` wins. The result may be too permissive, but merging never fails.
void merge(json::object& into, const json::value& from) {
  if (!from.is_object()) return;
  for (const auto& [key, value] : from.get_object()) {
    if (key == "$defs" || key == "definitions" || key == "description") continue;
    if (key == "pattern" && into.contains(key)) {
      json::value& more = into[kMorePatterns];
      (more.is_array() ? more.get_array() : more.emplace_array()).push_back(value);
      continue;
    }
    json::value& slot = into[key];
    if (key == "properties" && slot.is_object() && value.is_object()) {
      for (const auto& [name, property] : value.get_object()) slot.get_object()[name] = property;
    } else if ((key == "required" || key == "allOf") && slot.is_array() && value.is_array()) {
      slot.get_array().insert(slot.get_array().end(), value.get_array().begin(), value.get_array().end());
    } else {
      slot = value;
    }
  }
}

template <typename Value, typename Visit>
void walk(Value& schema, const Visit& visit) {
  if (auto* list = schema.if_array()) {
    for (auto& item : *list) walk(item, visit);
  }
  if (!schema.is_object()) return;
  visit(schema);
  if (!schema.is_object()) return;
  for (auto& entry : schema.get_object()) {
    const std::string_view key = entry.key();
    const bool is_map = key == "properties" || key == "patternProperties" || key == "$defs" ||
                        key == "definitions" || key == "dependentSchemas";
    const bool is_data = key == "const" || key == "enum" || key == "default" || key == "examples" ||
                         key == "dependentRequired" || key == "dependencies";
    if (is_map && entry.value().is_object()) {
      for (auto& named : entry.value().get_object()) walk(named.value(), visit);
    } else if (!is_data) {
      // An unknown keyword, such as OpenAPI's `components`, may hold the targets of references.
      walk(entry.value(), visit);
    }
  }
}

// An estimate of the cost of copying the value.
int64_t weight(const json::value& value);

int64_t weight(const json::object& members) {
  int64_t sum = 1;
  for (const auto& [key, item] : members) sum += std::ssize(key) / 64 + weight(item);
  return sum;
}

int64_t weight(const json::value& value) {
  if (value.is_object()) return weight(value.get_object());
  int64_t sum = 1 + (value.is_string() ? std::ssize(value.get_string()) / 64 : 0);
  if (const json::array* items = value.if_array()) {
    for (const json::value& item : *items) sum += weight(item);
  }
  return sum;
}

class Expander {
 public:
  explicit Expander(const json::value& root) : root_(root) {}

  void expand(json::object schema, const json::value& part, int depth) {
    if (part.is_bool() && !part.get_bool()) return;
    // References may form a cycle, and nested choices grow exponentially.
    gave_up |= depth > 32 || --steps_left_ < 0;
    if (gave_up) return;
    merge(schema, part);
    if (!can_afford(schema)) return;
    if (const json::value reference = take(schema, "$ref"); reference.is_string()) {
      const json::value* target = resolve_reference(root_, reference.get_string());
      return expand(std::move(schema), target != nullptr ? *target : json::value(), depth + 1);
    }
    if (json::value all = take(schema, "allOf"); all.is_array() && !all.get_array().empty()) {
      const json::value last = std::move(all.get_array().back());
      all.get_array().pop_back();
      schema["allOf"] = std::move(all);
      return expand(std::move(schema), last, depth + 1);
    }
    for (const std::string_view key : {"anyOf", "oneOf"}) {
      if (const json::value choices = take(schema, key); choices.is_array()) {
        for (const json::value& choice : choices.get_array()) {
          if (!gave_up) expand(schema, choice, depth + 1);
        }
        return;
      }
    }
    split_by_type(std::move(schema));
  }

  std::vector<json::value> found;
  bool gave_up = false;

 private:
  bool can_afford(const json::object& copy) {
    weight_left_ -= weight(copy);
    gave_up |= weight_left_ < 0;
    return !gave_up;
  }

  void split_by_type(json::object schema) {
    json::value constants = schema.contains("const") ? json::array{schema["const"]} : take(schema, "enum");
    if (constants.is_array()) {
      for (const json::value& constant : constants.get_array()) {
        found.emplace_back(json::object{{"type", type_name(constant)}, {"const", constant}});
      }
      return;
    }
    json::value types = take(schema, "type");
    if (types.is_null() && schema.contains("properties")) types = "object";
    if (types.is_null() && schema.contains("items")) types = "array";
    if (!types.is_array()) types = json::array{types};
    for (const json::value& type : types.get_array()) {
      if (!can_afford(schema)) return;
      found.emplace_back(schema);
      for (const std::string_view known :
           {"string", "integer", "number", "boolean", "null", "array", "object"}) {
        if (type.is_string() && type.get_string() == known) found.back().get_object()["type"] = known;
      }
    }
  }

  const json::value& root_;
  int steps_left_ = 1000;
  int64_t weight_left_ = 250'000;
};

}  // namespace

std::optional<json::value> parse_json(std::string_view text) {
  json::error_code error;
  json::parse_options options;
  options.max_depth = 100;
  json::value value = json::parse(text, error, {}, options);
  if (error) return std::nullopt;
  return value;
}

const json::value* member(const json::value& value, std::string_view key) {
  return value.is_object() ? value.get_object().if_contains(key) : nullptr;
}

const json::object* object_member(const json::value& value, std::string_view key) {
  const json::value* found = member(value, key);
  return found != nullptr ? found->if_object() : nullptr;
}

const json::array* array_member(const json::value& value, std::string_view key) {
  const json::value* found = member(value, key);
  return found != nullptr ? found->if_array() : nullptr;
}

std::string_view string_member(const json::value& value, std::string_view key) {
  const json::value* found = member(value, key);
  return found != nullptr && found->is_string() ? std::string_view(found->get_string()) : std::string_view();
}

std::optional<int64_t> count_member(const json::value& value, std::string_view key) {
  const json::value* found = member(value, key);
  if (found == nullptr || !found->is_int64() || found->get_int64() < 0) return std::nullopt;
  return found->get_int64();
}

json::value take(json::object& members, std::string_view key) {
  const auto found = members.find(key);
  if (found == members.end()) return nullptr;
  json::value value = std::move(found->value());
  members.erase(found);
  return value;
}

std::string scalar_text(const json::value& scalar) {
  if (!scalar.is_double()) return json::serialize(scalar);
  char digits[32];
  return {digits, std::to_chars(digits, digits + sizeof(digits), scalar.get_double()).ptr};
}

const json::value* resolve_reference(const json::value& root, std::string_view reference) {
  if (!reference.starts_with('#')) return nullptr;
  std::string pointer;
  for (size_t at = 1; at < reference.size(); ++at) {
    unsigned char byte = reference[at];
    const char* digits = reference.data() + at + 1;
    if (byte == '%' && at + 2 < reference.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2)
      at += 2;
    pointer += static_cast<char>(byte);
  }
  json::error_code error;
  return root.find_pointer(pointer, error);
}

void for_each_subschema(json::value& schema, const std::function<void(json::value&)>& visit) {
  walk(schema, visit);
}

void for_each_subschema(const json::value& schema, const std::function<void(const json::value&)>& visit) {
  walk(schema, visit);
}

std::optional<std::vector<json::value>> exact_alternatives(const json::value& schema,
                                                           const json::value& root) {
  Expander expander(root);
  expander.expand({}, schema, 0);
  if (expander.gave_up) return std::nullopt;
  return std::move(expander.found);
}

std::vector<json::value> alternatives(const json::value& schema, const json::value& root) {
  return exact_alternatives(schema, root).value_or(std::vector<json::value>{json::object()});
}

void drop_large_bounds(json::value& schema) {
  // The lexer would need a new state for every character of a long string.
  constexpr int64_t kMaxBound = 16384;
  if (json::array* items = schema.if_array()) {
    for (json::value& item : *items) drop_large_bounds(item);
  } else if (json::object* members = schema.if_object()) {
    for (const std::string_view bound : {"maxLength", "maxItems"}) {
      if (count_member(schema, bound) > kMaxBound) members->erase(bound);
    }
    for (auto& entry : *members) drop_large_bounds(entry.value());
  }
}

bool limit_patterns(json::value& schema, size_t& bytes_left) {
  bool kept_all = true;
  if (json::array* items = schema.if_array()) {
    for (json::value& item : *items) kept_all &= limit_patterns(item, bytes_left);
  } else if (json::object* members = schema.if_object()) {
    const auto keep_or_drop = [&](std::string_view keyword, size_t bytes) {
      if (bytes > bytes_left) {
        members->erase(keyword);
        kept_all = false;
      } else {
        bytes_left -= bytes;
      }
    };
    keep_or_drop("pattern", string_member(schema, "pattern").size());
    if (const json::object* keyed = object_member(schema, "patternProperties")) {
      size_t bytes = 1;
      for (const auto& entry : *keyed) bytes += entry.key().size();
      keep_or_drop("patternProperties", bytes);
    }
    for (auto& entry : *members) kept_all &= limit_patterns(entry.value(), bytes_left);
  }
  return kept_all;
}

std::string_view type_name(const json::value& value) {
  if (value.is_string()) return "string";
  if (value.is_number()) return value.is_double() ? "number" : "integer";
  if (value.is_structured()) return value.is_array() ? "array" : "object";
  return value.is_bool() ? "boolean" : "null";
}

}  // namespace sluice::chat
