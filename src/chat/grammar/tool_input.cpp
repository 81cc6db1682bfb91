#include "chat/grammar/tool_input.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

#include "chat/grammar/json_regex.h"
#include "chat/schema.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

constexpr size_t kMaxDepth = 100;

// Lark's `common` module.
const std::map<std::string_view, std::string_view> kCommon = {
    {"DIGIT", "[0-9]"},
    {"HEXDIGIT", "[0-9a-fA-F]"},
    {"INT", "[0-9]+"},
    {"SIGNED_INT", "[+-]?[0-9]+"},
    {"DECIMAL", R"([0-9]+\.[0-9]*|\.[0-9]+)"},
    {"FLOAT", R"([0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)"},
    {"SIGNED_FLOAT", R"([+-]?([0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?))"},
    {"NUMBER", R"(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)"},
    {"SIGNED_NUMBER", R"([+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)"},
    {"ESCAPED_STRING", R"("([^"\\]|\\.)*")"},
    {"LCASE_LETTER", "[a-z]"},
    {"UCASE_LETTER", "[A-Z]"},
    {"LETTER", "[A-Za-z]"},
    {"WORD", "[A-Za-z]+"},
    {"CNAME", "[_A-Za-z][_A-Za-z0-9]*"},
    {"WS_INLINE", R"([ \t]+)"},
    {"WS", R"([ \t\f\r\n]+)"},
    {"CR", R"(\r)"},
    {"LF", R"(\n)"},
    {"NEWLINE", R"((\r?\n)+)"},
    {"SH_COMMENT", R"(#[^\n]*)"},
    {"CPP_COMMENT", R"(//[^\n]*)"},
    {"C_COMMENT", R"(/\*([^*]|\*+[^*/])*\*+/)"},
    {"SQL_COMMENT", R"(--[^\n]*)"},
};

struct Symbol {
  enum class Kind { kName, kText, kRegex, kSign };
  Kind kind;
  std::string text;

  bool is(std::string_view sign) const { return kind == Kind::kSign && text == sign; }
};
using Body = std::vector<Symbol>;
using Definitions = std::map<std::string, Body>;
using enum Symbol::Kind;

constexpr const char* kIgnored = "%ignore";

std::string_view take(std::string_view& rest, size_t length) {
  const std::string_view taken = rest.substr(0, length);
  rest.remove_prefix(taken.size());
  return taken;
}

// With the delimiters.
std::string_view take_delimited(std::string_view& rest) {
  size_t end = 1;
  while (end < rest.size() && rest[end] != rest[0]) end += rest[end] == '\\' ? 2 : 1;
  if (end >= rest.size()) throw std::runtime_error("a string or a regex is not closed");
  return take(rest, end + 1);
}

std::string take_string(std::string_view& rest) {
  const std::optional<json::value> text =
      rest.starts_with('"') ? parse_json(take_delimited(rest)) : std::nullopt;
  if (!text) throw std::runtime_error("a string is malformed");
  return std::string(text->as_string());
}

Symbol take_symbol(std::string_view& rest) {
  if (rest[0] == '"') {
    std::string text = take_string(rest);
    if (rest.starts_with("..")) {
      take(rest, 2);
      return {kRegex, "[" + escape_regex(text) + "-" + escape_regex(take_string(rest)) + "]"};
    }
    if (!rest.starts_with('i')) return {kText, std::move(text)};
    take(rest, 1);
    return {kRegex, "(?i:" + escape_regex(text) + ")"};
  }
  if (rest[0] == '/') {
    const std::string_view delimited = take_delimited(rest);
    const std::string flags(take(rest, rest.find_first_not_of("imsux")));
    return {kRegex, ("(?" + flags + ":").append(delimited.substr(1, delimited.size() - 2)) + ")"};
  }
  if (rest[0] == '{') return {kSign, std::string(take(rest, std::min(rest.find('}'), rest.size() - 1) + 1))};
  if (rest[0] == '~') {
    std::string counts(take(rest, rest.find_first_not_of("0123456789. ", 1)).substr(1));
    std::erase(counts, ' ');
    if (counts.empty()) throw std::runtime_error("negation is not supported");
    const size_t dots = counts.find("..");
    return {kSign,
            "{" + (dots == std::string::npos ? counts + "," + counts : counts.replace(dots, 2, ",")) + "}"};
  }
  size_t length = rest[0] == '%' ? 1 : 0;
  while (length < rest.size() &&
         (std::isalnum(static_cast<unsigned char>(rest[length])) != 0 || rest[length] == '_' ||
          rest[length] == '.' || (rest[length] == '-' && length > 0 && rest.substr(length, 2) != "->")))
    ++length;
  if (length > 0) return {kName, std::string(take(rest, length))};
  return {kSign, std::string(take(rest, rest.starts_with("->") ? 2 : 1))};
}

// A line that starts with a bar continues the one before.
std::vector<Body> read_statements(std::string_view rest) {
  std::vector<Body> statements;
  for (bool starts_line = true; !rest.empty();) {
    if (rest[0] == '#' || rest.starts_with("//")) {
      take(rest, rest.find('\n'));
    } else if (is_space(rest[0])) {
      starts_line |= take(rest, 1) == "\n";
    } else {
      if (std::exchange(starts_line, false) && (rest[0] != '|' || statements.empty()))
        statements.emplace_back();
      statements.back().push_back(take_symbol(rest));
    }
  }
  return statements;
}

void read_import(const Body& statement, Definitions& definitions) {
  for (size_t at = 1; at < statement.size(); ++at) {
    const std::string& path = statement[at].text;
    if (statement[at].kind != kName || path == "common") continue;
    const auto found = kCommon.find(std::string_view(path).substr(path.rfind('.') + 1));
    if (found == kCommon.end()) throw std::runtime_error("it imports " + path);
    const bool is_renamed = at + 2 < statement.size() && statement[at + 1].is("->");
    definitions[is_renamed ? statement[at + 2].text : std::string(found->first)] = {
        {kRegex, std::string(found->second)}};
    if (is_renamed) break;
  }
}

Definitions read_lark(std::string_view source) {
  Definitions definitions;
  for (Body& statement : read_statements(source)) {
    if (statement.size() > 1 && (statement[0].is("?") || statement[0].is("!")))
      statement.erase(statement.begin());
    const std::string& name = statement[0].text;
    if (name == "%import") {
      read_import(statement, definitions);
    } else if (name == kIgnored) {
      Body& ignored = definitions[kIgnored];
      if (!ignored.empty()) ignored.push_back({kSign, "|"});
      ignored.insert(ignored.end(), statement.begin() + 1, statement.end());
    } else if (statement.size() > 1 && statement[0].kind == kName && statement[1].is(":")) {
      definitions[name.substr(0, name.find('.'))] = {statement.begin() + 2,
                                                     statement.end()};  // less a priority
    } else {
      throw std::runtime_error("the statement " + literal(name) + " is not plain Lark");
    }
  }
  return definitions;
}

bool is_rule(const std::string& name) {
  return name != kIgnored &&
         std::ranges::any_of(name, [](unsigned char sign) { return std::islower(sign) != 0; });
}

class Embedder {
 public:
  Embedder(Lark& lark, Definitions definitions, bool in_json)
      : lark_(lark),
        definitions_(std::move(definitions)),
        in_json_(in_json),
        keeps_rules_(is_recursive("start", 0)) {}

  bool keeps_rules() const { return keeps_rules_; }

  std::string embed(const std::string& name, size_t depth = 0) {
    if (const auto found = names_.find(name); found != names_.end()) return found->second;
    if (depth > kMaxDepth) throw std::runtime_error("its definitions nest too deeply");
    if (!keeps_rules_ || !is_rule(name)) return names_[name] = lark_.terminal(expression(name, depth));
    std::string rule = names_[name] = lark_.new_name();
    lark_.add(rule, expression(name, depth));
    return rule;
  }

 private:
  const Body& body_of(const std::string& name) const {
    const auto found = definitions_.find(name);
    if (found == definitions_.end()) throw std::runtime_error(literal(name) + " is not defined");
    return found->second;
  }

  bool is_recursive(const std::string& name, size_t depth) {
    const auto [state, is_new] = is_open_.emplace(name, true);
    if (!is_new || depth > kMaxDepth) return state->second;
    const Body& body = body_of(name);
    for (size_t at = 0; at < body.size(); ++at) {
      if (body[at].is("->")) {
        ++at;
      } else if (body[at].kind == kName && is_recursive(body[at].text, depth + 1)) {
        return true;
      }
    }
    return state->second = false;
  }

  std::string leaf(const Symbol& symbol) const {
    if (symbol.kind == kRegex)
      return between_slashes(in_json_ ? json_escaped_regex(symbol.text) : symbol.text);
    const std::string quoted = literal(symbol.text);
    return in_json_ ? literal(quoted.substr(1, quoted.size() - 2)) : quoted;
  }

  std::string expression(const std::string& name, size_t depth) {
    const Body& body = body_of(name);
    const bool skips = is_rule(name) && definitions_.contains(kIgnored);
    const std::string ignored = skips ? " " + embed(kIgnored, depth + 1) + "*" : "";
    std::string out;
    bool is_empty = true;  // the alternative so far
    for (size_t at = 0; at < body.size(); ++at) {
      const Symbol& symbol = body[at];
      if (symbol.is("->")) {
        ++at;
        continue;
      }
      const bool ends = symbol.is("|") || symbol.is(")") || symbol.is("]");
      if (ends && is_empty) out += " \"\"";
      is_empty = symbol.is("|") || symbol.is("(") || symbol.is("[");
      if (symbol.kind == kName && is_rule(symbol.text)) {
        out.append(" ").append(embed(symbol.text, depth + 1));
      } else if (symbol.kind != kSign) {
        out.append(" (")
            .append(symbol.kind == kName ? embed(symbol.text, depth + 1) : leaf(symbol))
            .append(ignored)
            .append(")");
      } else if (std::string_view("()[]|?*+{").find(symbol.text[0]) != std::string_view::npos) {
        out += symbol.is("[") ? " (" : symbol.is("]") ? ")?" : symbol.text;
      } else {
        throw std::runtime_error(literal(symbol.text) + " is not plain Lark");
      }
    }
    return is_empty ? out + " \"\"" : out;
  }

  Lark& lark_;
  const Definitions definitions_;
  const bool in_json_;
  std::map<std::string, bool> is_open_;  // in the search for recursion
  const bool keeps_rules_;
  std::map<std::string, std::string> names_;
};

// A lexeme matches in full anyway, and may have no anchors.
std::string without_anchors(std::string_view pattern) {
  if (pattern.starts_with('^')) pattern.remove_prefix(1);
  if (pattern.ends_with('$') && !pattern.ends_with("\\$")) pattern.remove_suffix(1);
  return "(?:" + std::string(pattern) + ")";
}

}  // namespace

std::string tool_input_value(Lark& lark, const ToolCallFormat& format, const OutputFormat& input) {
  const bool is_tagged = format.syntax == ArgumentSyntax::kTagged;
  const bool in_json = !is_tagged && format.syntax != ArgumentSyntax::kGemma;
  const std::string_view opener = in_json ? "\"" : is_tagged ? format.tags.key_close : format.quote;
  const std::string_view closer = is_tagged ? format.tags.value_close : opener;
  Embedder embedder(lark,
                    input.kind == OutputFormat::Kind::kRegex
                        ? Definitions{{"start", {{kRegex, without_anchors(input.definition)}}}}
                        : read_lark(input.definition),
                    in_json);
  std::string text = embedder.embed("start");
  if (embedder.keeps_rules()) return literal(opener) + " " + text + exactly(closer);
  if (!in_json) text = "(" + text + " & ~/(?s:.*)" + escape_regex(trim(closer)) + "(?s:.*)/)";
  return literal(opener) + " " + lark.terminal(text + " " + literal(closer));
}

}  // namespace sluice::chat
