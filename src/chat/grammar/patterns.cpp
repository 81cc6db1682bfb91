#include "chat/grammar/patterns.h"

#include <algorithm>
#include <optional>
#include <span>

#include "chat/grammar/lark.h"

namespace sluice::chat {
namespace {

using Tokens = std::span<const std::string>;

constexpr size_t kNone = std::string_view::npos;
constexpr const char* kAnyText = "(?s:.*)";

bool is_any_of(std::string_view text, size_t at, std::string_view bytes) {
  return at < text.size() && bytes.find(text[at]) != kNone;
}

size_t through(std::string_view text, char last) { return std::min(text.find(last), text.size() - 1) + 1; }

// Takes one character, or one escape.
std::string take_atom(std::string_view& text) {
  size_t size = text[0] == '\\' ? 2 : 1;
  if (size == 2 && is_any_of(text, 1, "pPux") && is_any_of(text, 2, "{")) {
    size = through(text, '}');
  } else if (text.starts_with("\\k<")) {
    size = through(text, '>');
  } else if (size == 2 && is_any_of(text, 1, "pPux")) {
    size = text[1] == 'u' ? 6 : text[1] == 'x' ? 4 : 3;
  }
  while (size < text.size() && (text[size] & 0xC0) == 0x80) ++size;
  std::string atom(text.substr(0, size));
  text.remove_prefix(atom.size());
  if (atom == "\\<" || atom == "\\>") return atom.substr(1);
  return atom == "\\0" ? "\\x00" : atom == "\\Z" ? "$" : atom;
}

bool starts_with_shorthand(std::string_view text) {
  return text.starts_with('\\') && is_any_of(text, 1, "dDsSwWpP");
}

std::string take_class(std::string_view& text) {
  if (text.starts_with("[^]") && !text.starts_with("[^]]")) {
    text.remove_prefix(3);
    return "[\\s\\S]";
  }
  std::string set = text.starts_with("[^") ? "[^" : "[";
  text.remove_prefix(set.size());
  std::string last;
  while (!text.empty() && (text[0] != ']' || last.empty())) {
    const size_t posix_end = text.starts_with("[:") ? text.substr(0, 12).find(":]") : kNone;
    if (posix_end != kNone) {
      last = text.substr(0, posix_end + 2);
      text.remove_prefix(last.size());
    } else {
      const bool follows_shorthand = starts_with_shorthand(last);
      last = take_atom(text);
      const bool is_no_range = last == "-" && (follows_shorthand || starts_with_shorthand(text));
      if (is_no_range || last == "[" || last == "]" || last == "&" || last == "~") last.insert(0, "\\");
      if (last == "\\b") last = "\\x08";
    }
    set += last;
  }
  return text.empty() ? set : set + take_atom(text);
}

// A brace that starts no count stands for itself.
std::string take_brace(std::string_view& text) {
  const size_t end = text.find_first_not_of("0123456789,", 1);
  const bool is_count = end > 1 && is_any_of(text, end, "}");
  std::string token = is_count ? std::string(text.substr(0, end + 1)) : "\\{";
  text.remove_prefix(is_count ? token.size() : 1);
  return token.starts_with("{,") ? token.insert(1, "0") : token;
}

std::vector<std::string> split(std::string_view text) {
  std::vector<std::string> tokens;
  while (!text.empty()) {
    const size_t sign = text.starts_with("(?<") ? 3 : 2;
    if (text.starts_with("(?") && is_any_of(text, sign, "=!")) {
      tokens.emplace_back(text.substr(0, sign + 1));
      text.remove_prefix(sign + 1);
    } else {
      tokens.push_back(text[0] == '['   ? take_class(text)
                       : text[0] == '{' ? take_brace(text)
                                        : take_atom(text));
    }
  }
  return tokens;
}

// The index of the first `wanted` outside any group that opens in `tokens`, or their size.
size_t find_outside_groups(Tokens tokens, std::string_view wanted) {
  int depth = 0;
  for (size_t at = 0; at < tokens.size(); ++at) {
    if (depth == 0 && tokens[at] == wanted) return at;
    depth += tokens[at][0] == '(' ? 1 : tokens[at] == ")" ? -1 : 0;
  }
  return tokens.size();
}

bool starts_with_quantifier(Tokens tokens) { return !tokens.empty() && is_any_of(tokens[0], 0, "*+?{"); }

std::string without_assertions(Tokens tokens, bool& is_relaxed) {
  std::string text;
  for (size_t at = 0; at < tokens.size(); ++at) {
    const std::string& token = tokens[at];
    const bool looks_around = token.starts_with("(?");
    const size_t end = looks_around ? at + 1 + find_outside_groups(tokens.subspan(at + 1), ")") : at;
    const bool is_escape = token[0] == '\\';
    const bool refers_back = is_escape && is_any_of(token, 1, "123456789k");
    if (end == tokens.size() || !(looks_around || refers_back || (is_escape && is_any_of(token, 1, "bB")))) {
      text += token;
      continue;
    }
    is_relaxed = true;
    at = end;
    text += refers_back ? kAnyText : starts_with_quantifier(tokens.subspan(at + 1)) ? "(?:)" : "";
  }
  return text;
}

bool is_one_character(const std::string& token) {
  return token[0] == '\\' ? !is_any_of(token, 1, "123456789kbBAz") : !is_any_of(token, 0, "()|*+?{^$.");
}

std::string all_but(const std::string& character) {
  if (character.starts_with("[^")) return (is_any_of(character, 2, "^") ? "[\\" : "[") + character.substr(2);
  if (character.starts_with('[')) return "[^" + character.substr(1);
  return "[^" + (character.starts_with('\\') ? character : escape_regex(character)) + "]";
}

// A pattern for the texts that do not start with a match of `tokens`, which have no `|` outside groups.
std::optional<std::string> complement(Tokens tokens) {
  constexpr size_t kMaxCharacters = 32;  // each one nests a group
  if (!tokens.empty() && tokens.front() == "^") tokens = tokens.subspan(1);
  const bool to_end = !tokens.empty() && tokens.back() == "$";
  if (to_end) tokens = tokens.first(tokens.size() - 1);
  if (to_end && tokens.size() == 2 && is_one_character(tokens[0]) && (tokens[1] == "*" || tokens[1] == "+"))
    return all_but(tokens[0]);
  const bool anywhere = tokens.size() > 2 && tokens[0] == "." && tokens[1] == "*";
  if (anywhere) tokens = tokens.subspan(2);
  if (tokens.size() > kMaxCharacters || !std::ranges::all_of(tokens, is_one_character)) return std::nullopt;
  if (anywhere) {
    const std::string other = all_but(tokens[0]);
    if (tokens.size() == 1) return to_end ? "^(?:" + (kAnyText + other) + ")?$" : "^" + other + "*$";
    if (to_end || tokens.size() > 2 || tokens[0] != tokens[1]) return std::nullopt;
    return "^(?:" + other + "|" + tokens[0] + other + ")*" + tokens[0] + "?$";
  }
  std::string rest = to_end ? "(?s:.+)" : "";
  for (size_t at = tokens.size(); at-- > 0;) {
    std::string choices = "(?:|" + all_but(tokens[at]) + kAnyText;
    if (!rest.empty()) choices.append("|").append(tokens[at]).append(rest);
    rest = choices + ")";
  }
  return rest.empty() ? std::nullopt : std::optional("^" + rest + "$");
}

void add_complements(Tokens choices, Patterns& patterns) {
  while (true) {
    const size_t bar = find_outside_groups(choices, "|");
    std::optional<std::string> pattern = complement(choices.first(bar));
    patterns.is_relaxed |= !pattern;
    if (pattern) patterns.all.push_back(std::move(*pattern));
    if (bar == choices.size()) return;
    choices = choices.subspan(bar + 1);
  }
}

// In a schema's pattern, as in JavaScript, digits and word characters are ASCII.
std::string with_ascii_classes(std::string_view pattern) {
  std::string out;
  while (!pattern.empty()) {
    const std::string_view atom = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    out += atom == "\\d" ? "[0-9]" : atom == "\\w" ? "[0-9A-Za-z_]" : atom;
    pattern.remove_prefix(atom.size());
  }
  return out;
}

}  // namespace

Patterns translate_pattern(std::string_view pattern) {
  const std::vector<std::string> all = split(pattern);
  Patterns patterns{.all = {""}};
  Tokens tokens = all;
  const bool has_choices = find_outside_groups(tokens, "|") < tokens.size();
  while (!has_choices && !tokens.empty()) {
    size_t taken = 1;
    if (tokens[0] != "^") {
      if (tokens[0] != "(?=" && tokens[0] != "(?!") break;
      taken = 2 + find_outside_groups(tokens.subspan(1), ")");
      if (taken > tokens.size() || starts_with_quantifier(tokens.subspan(taken))) break;
      const Tokens body = tokens.subspan(1, taken - 2);
      if (tokens[0] == "(?=") {
        patterns.all.push_back("^(?:" + without_assertions(body, patterns.is_relaxed) + ")");
      } else {
        add_complements(body, patterns);
      }
    }
    patterns.all[0] = "^";
    tokens = tokens.subspan(taken);
  }
  patterns.all[0] += without_assertions(tokens, patterns.is_relaxed);
  return patterns;
}

// Each choice has its own anchors, so ^a|b$ is either of two patterns.
std::string anchored(std::string_view pattern) {
  const std::vector<std::string> all = split(pattern);
  std::string whole;
  for (Tokens rest = all;;) {
    const size_t bar = find_outside_groups(rest, "|");
    const Tokens choice = rest.first(bar);
    const bool from_start = !choice.empty() && choice.front() == "^";
    const bool to_end = !choice.empty() && choice.back() == "$";
    whole.append(from_start ? "" : kAnyText).append("(?:");
    for (size_t at = from_start ? 1 : 0; at + (to_end ? 1 : 0) < choice.size(); ++at) whole += choice[at];
    whole.append(")").append(to_end ? "" : kAnyText);
    if (bar == rest.size()) return between_slashes(with_ascii_classes(whole));
    whole += '|';
    rest = rest.subspan(bar + 1);
  }
}

}  // namespace sluice::chat
