// The grammar of argument objects. The grammar of their values is in argument_values.cpp.
#include "chat/grammar/arguments.h"

#include <algorithm>
#include <set>

#include "chat/grammar/patterns.h"
#include "chat/grammar/tool_input.h"
#include "sluice/error.h"

namespace sluice::chat {
namespace {

// llguidance's parametric rules carry a 64-bit parameter, used here as a bitset of the keys already written.
constexpr size_t kTrackedKeys = 63;

constexpr std::string_view kJsonSpace = " /[ \\n\\t]{1,12}/? ";

std::string hex(uint64_t bits) {
  std::string digits;
  for (; bits > 0 || digits.empty(); bits /= 16) digits.insert(0, 1, "0123456789abcdef"[bits % 16]);
  return "0x" + digits;
}

}  // namespace

std::string ArgumentGrammar::arguments() {
  std::vector<std::string> choices;
  const std::vector<json::value> kinds = kinds_of(root_);
  unions_ = kinds.size() > 1 ? 1 : 0;
  for (const json::value& choice : kinds) {
    const std::string_view type = string_member(choice, "type");
    if (type == "object" || type.empty()) choices.push_back(object(choice, true));
  }
  if (choices.empty()) choices.push_back(object(json::object(), true));
  return lark_.rule(any_of(choices));
}

void ArgumentGrammar::relax() const {
  if (!tool_.strict) return;
  throw RequestError("tools", "tools: the schema of the strict tool " + literal(tool_.name) +
                                  " cannot be enforced: it passes the limit on a grammar's size or depth");
}

std::vector<json::value> ArgumentGrammar::kinds_of(const json::value& schema) const {
  if (auto kinds = exact_alternatives(schema, root_)) return std::move(*kinds);
  relax();
  return {json::object()};
}

std::string ArgumentGrammar::object(const json::value& schema, bool is_top) {
  const json::object* properties = object_member(schema, "properties");
  const json::value* others = member(schema, "additionalProperties");
  const json::value anything = json::object();
  std::set<std::string_view> required;
  if (const json::array* names = array_member(schema, "required")) {
    for (const json::value& name : *names) {
      if (name.is_string()) required.insert(name.get_string());
    }
  }

  std::vector<Pair> pairs;
  if (properties != nullptr) {
    for (const auto& [name, property] : *properties) {
      const bool is_required = required.erase(name) > 0;
      if (property == false) continue;
      const bool has_grammar = is_top && name == "input" && tool_.input_format != nullptr;
      pairs.push_back(
          {key(name, is_top) +
               (has_grammar ? tool_input_value(lark_, format_, *tool_.input_format) : value(property)),
           is_required});
    }
  }
  const json::value& other_schema = others != nullptr && others->is_object() ? *others : anything;
  for (const std::string_view name : required)
    pairs.push_back({key(name, is_top) + value(other_schema), true});
  // JSON Schema allows additional properties by default, but an undeclared key from a model is a typo of a
  // declared one, so they are allowed only on request.
  const bool is_open =
      others != nullptr ? *others != false : properties == nullptr || (properties->empty() && !is_top);
  const json::object* keyed = object_member(schema, "patternProperties");
  if (is_open || keyed != nullptr) pairs.resize(std::max(pairs.size(), kTrackedKeys));
  if (keyed != nullptr) {
    for (const auto& [pattern, values] : *keyed) {
      if (values != false) pairs.push_back({other_key(schema, is_top, pattern) + value(values), false});
    }
  }
  if (is_open && (keyed == nullptr || others != nullptr))
    pairs.push_back({other_key(schema, is_top) + value(other_schema), false});

  switch (format_.syntax) {
    case ArgumentSyntax::kTagged:
      return in_any_order(std::move(pairs), "") + exactly(format_.tags.end);
    case ArgumentSyntax::kGemma:
      return "\"{\" " + in_any_order(std::move(pairs), "\",\" ") + " \"}\"";
    case ArgumentSyntax::kPython:
      return (is_top ? "\"(\" " : "\"{\" ") + in_any_order(std::move(pairs), "\",\" \" \"? ") +
             (is_top ? " \")\"" : " \"}\"");
    default:
      const std::string space(kJsonSpace);
      return "\"{\"" + space + in_any_order(std::move(pairs), "\",\"" + space) + " /[ \\n\\t]{0,12}\\}/";
  }
}

// Models do not follow the schema's key order (Gemma sorts its keys). With a fixed order, writing a later key
// first would silently forbid the optional keys before it.
std::string ArgumentGrammar::in_any_order(std::vector<Pair> pairs, const std::string& separator) {
  const size_t required = std::ranges::partition(pairs, &Pair::required).begin() - pairs.begin();
  for (size_t i = kTrackedKeys; i < required; ++i) {
    pairs[0].expression += " " + separator + std::exchange(pairs[i].expression, {});
  }
  const std::string rest = lark_.new_name();
  std::string more = required == 0
                         ? "\"\""
                         : "\"\" %if is_ones([0:" + std::to_string(std::min(required, kTrackedKeys)) + "])";
  std::string first = required == 0 ? "\"\"" : "";
  for (size_t i = 0; i < pairs.size(); ++i) {
    if (pairs[i].expression.empty()) continue;
    const std::string step = lark_.rule(pairs[i].expression) + " " + rest + "::";
    const std::string bit = "(" + std::to_string(i) + ")";
    first.append(first.empty() ? "" : " | ")
        .append(step)
        .append(hex(i < kTrackedKeys ? uint64_t{1} << i : 0));
    more.append("\n  | ").append(separator).append(step);
    if (i < kTrackedKeys) {
      more.append("set_bit").append(bit).append(" %if bit_clear").append(bit);
    } else {
      more += "_";
    }
  }
  if (first == "\"\"") return "";
  lark_.add(rest + "::_", more);
  return lark_.rule(first);
}

std::string ArgumentGrammar::key(std::string_view name, bool is_top) const {
  const std::string text(name);
  if (format_.syntax == ArgumentSyntax::kTagged) {
    return literal(std::string(format_.tags.key_open) + text) + " ";
  }
  if (format_.syntax == ArgumentSyntax::kGemma) {
    const bool can_be_bare = !text.empty() && text.find_first_of(":=,<{}\"'\n ]") == std::string::npos;
    const std::string quote(can_be_bare ? "" : format_.quote);
    return literal(quote + text + quote + ":") + " ";
  }
  if (format_.syntax == ArgumentSyntax::kPython && is_top) return literal(text + "=") + " ";
  const std::string quoted = literal(literal(name) + ":");
  const bool may_be_single =
      format_.syntax == ArgumentSyntax::kPython && text.find_first_of("'\\\n") == std::string::npos;
  return (may_be_single ? any_of({quoted, literal("'" + text + "':")}) : quoted) + " \" \"? ";
}

// A key that the schema does not name. It matches `pattern`, or without one, none of `patternProperties`.
std::string ArgumentGrammar::other_key(const json::value& schema, bool is_top, std::string_view pattern) {
  const bool is_tagged = format_.syntax == ArgumentSyntax::kTagged;
  const bool is_bare = is_tagged || format_.syntax == ArgumentSyntax::kGemma ||
                       (format_.syntax == ArgumentSyntax::kPython && is_top);
  std::string name = is_bare ? "/[\\p{L}0-9_@$.\\x2F-]{1,64}/" : R"(/[^"\\\x00-\x1F]{1,64}/)";
  if (is_bare && format_.syntax == ArgumentSyntax::kPython) name = "/[A-Za-z_][A-Za-z0-9_]{0,63}/";
  if (const json::object* properties = object_member(schema, "properties")) {
    for (const auto& property : *properties) name += " & ~" + literal(property.key());
  }
  std::string matching = name;
  if (!pattern.empty()) {
    matching += " & " + anchored(pattern);
  } else if (const json::object* keyed = object_member(schema, "patternProperties")) {
    for (const auto& entry : *keyed) matching += " & ~" + anchored(entry.key());
  }
  name =
      lark_.terminal(matching == name || !check_ || check_("start: KEY\nKEY: " + matching) ? matching : name);
  if (is_tagged) return lark_.terminal(literal(format_.tags.key_open) + " " + name) + " ";
  if (is_bare)
    return lark_.terminal(name + (format_.syntax == ArgumentSyntax::kGemma ? " \":\"" : " \"=\"")) + " ";
  return lark_.terminal("\"\\\"\" " + name + " \"\\\":\"") + " \" \"? ";
}

}  // namespace sluice::chat
