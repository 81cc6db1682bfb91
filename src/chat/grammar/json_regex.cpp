#include "chat/grammar/json_regex.h"

#include <algorithm>
#include <bitset>
#include <charconv>
#include <optional>
#include <stdexcept>
#include <vector>

namespace sluice::chat {
namespace {

constexpr std::string_view kEscaped = "\"\\\n\r\t";
constexpr std::string_view kEscapeLetters[] = {R"(\x22)", R"(\x5C)", "n", "r", "t"};
constexpr std::string_view kPlain = R"([^\x22\x5C\x00-\x1F])";

// Which of kEscaped an atom matches. Nothing if that is not known, and they are then left out.
using Matches = std::optional<std::bitset<kEscaped.size()>>;

Matches between(int first, int last) {
  Matches matches = 0;
  for (size_t index = 0; index < kEscaped.size(); ++index)
    (*matches)[index] = kEscaped[index] >= first && kEscaped[index] <= last;
  return matches;
}

// Removes one character or escape from the start of `rest`.
std::string_view take_atom(std::string_view& rest) {
  size_t length = 1;
  if (rest[0] == '\\' && rest.size() > 1) {
    const bool takes_more = std::string_view("xuUpP").find(rest[1]) != std::string_view::npos;
    length = !takes_more                ? 2
             : rest.substr(2, 1) == "{" ? std::min(rest.find('}'), rest.size() - 1) + 1
             : rest[1] == 'x'           ? 4
             : rest[1] == 'u'           ? 6
             : rest[1] == 'U'           ? 10
                                        : 3;
  }
  while (length < rest.size() && (rest[length] & 0xC0) == 0x80) ++length;
  const std::string_view atom = rest.substr(0, length);
  rest.remove_prefix(atom.size());
  return atom;
}

// The code of an atom that is one character; outside ASCII, some number above it.
std::optional<int> character_of(std::string_view atom) {
  if (atom[0] != '\\' || atom.size() == 1) return static_cast<unsigned char>(atom[0]);
  if (const size_t at = std::string_view("atnvfr").find(atom[1]); at != std::string_view::npos)
    return static_cast<unsigned char>("\a\t\n\v\f\r"[at]);
  if (std::string_view("sSdDwWpP").find(atom[1]) != std::string_view::npos) return std::nullopt;
  if (atom.size() == 2) return static_cast<unsigned char>(atom[1]);
  int code = 0;
  std::from_chars(atom.data() + (atom[2] == '{' ? 3 : 2), atom.data() + atom.size(), code, 16);
  return code;
}

Matches matches_of(std::string_view atom) {
  if (const std::optional<int> code = character_of(atom)) return between(*code, *code);
  if (atom[1] == 'p' || atom[1] == 'P') return std::nullopt;
  const Matches lower = atom[1] == 's' || atom[1] == 'S' ? between('\t', '\r') : Matches(0);
  return atom[1] >= 'a' ? lower : ~*lower;
}

// Removes a bracketed class from the start of `rest`.
Matches take_class(std::string_view& rest) {
  const bool is_negated = rest.starts_with("[^");
  rest.remove_prefix(is_negated ? 2 : 1);
  Matches all = 0;
  for (bool is_first = true; !rest.empty() && (is_first || rest[0] != ']'); is_first = false) {
    Matches item;
    if (rest[0] == '[' || rest.starts_with("&&") || rest.starts_with("~~") ||
        (rest.starts_with("--") && !is_first)) {
      int depth = 0;
      do {
        const std::string_view atom = take_atom(rest);
        depth += atom == "[" ? 1 : atom == "]" ? -1 : 0;
      } while (depth > 0 && !rest.empty());
    } else if (const std::string_view atom = take_atom(rest);
               rest.size() > 1 && rest[0] == '-' && rest[1] != ']') {
      rest.remove_prefix(1);
      const std::optional<int> first = character_of(atom);
      const std::optional<int> last = character_of(take_atom(rest));
      if (first && last) item = between(*first, *last);
    } else {
      item = matches_of(atom);
    }
    all = all && item ? Matches(*all | *item) : std::nullopt;
  }
  rest.remove_prefix(rest.empty() ? 0 : 1);
  return all && is_negated ? ~*all : all;
}

std::string with_escapes(std::string plain, Matches matches) {
  for (size_t index = 0; matches && index < kEscaped.size(); ++index) {
    if (!(*matches)[index]) continue;
    plain.append(plain.empty() ? "" : "|").append(R"((?-i:\x5C)").append(kEscapeLetters[index]).append(")");
  }
  return "(?:" + plain + ")";
}

std::string without_escaped(std::string_view atom) {
  return ("[" + std::string(atom) + "&&").append(kPlain) + "]";
}

}  // namespace

std::string json_escaped_regex(std::string_view pattern) {
  std::string out;
  std::vector<bool> dot_matches_all = {false};  // for each open group
  while (!pattern.empty()) {
    const std::string_view start = pattern;
    if (pattern[0] == '[') {
      const Matches matches = take_class(pattern);
      out += with_escapes(without_escaped(start.substr(0, start.size() - pattern.size())), matches);
    } else if (pattern.starts_with("(?") || pattern[0] == '{') {
      const std::string_view head =
          pattern.substr(0, std::min(pattern.find_first_of(":)>}"), pattern.size() - 1) + 1);
      pattern.remove_prefix(head.size());
      out += head;
      if (head[0] == '{') continue;
      if (!head.ends_with(')')) dot_matches_all.push_back(dot_matches_all.back());
      if (head.ends_with('>')) continue;
      if (head.find('x') != std::string_view::npos) throw std::runtime_error("the x flag is not supported");
      if (head.find('s') != std::string_view::npos) dot_matches_all.back() = head.find('s') < head.find('-');
    } else if (const std::string_view atom = take_atom(pattern); atom == ".") {
      out += with_escapes(std::string(kPlain), dot_matches_all.back() ? ~*Matches(0) : ~*between('\n', '\n'));
    } else if (!character_of(atom)) {
      out += with_escapes(without_escaped(atom), matches_of(atom));
    } else {
      if (atom == "(") dot_matches_all.push_back(dot_matches_all.back());
      if (atom == ")" && dot_matches_all.size() > 1) dot_matches_all.pop_back();
      const Matches matches = matches_of(atom);
      out += matches->any()             ? with_escapes("", matches)
             : character_of(atom) < ' ' ? without_escaped(atom)
                                        : std::string(atom);
    }
  }
  return out;
}

}  // namespace sluice::chat
