#include "text/early_exits.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace sluice::text {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr std::string_view kSpace = " \t\n";

// A {% ... %}.
struct Tag {
  size_t start = 0;
  size_t end = 0;
  std::string_view keyword;
  std::string_view rest;
  bool follows_directly = false;  // nothing is written between the tag before and this one
};

bool is_name_byte(char byte) { return std::isalnum(static_cast<unsigned char>(byte)) != 0 || byte == '_'; }

std::string_view stripped(std::string_view text, std::string_view bytes) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(bytes)));
  return text.substr(0, text.find_last_not_of(bytes) + 1);
}

// Just past the `closer` that is in no string.
size_t end_of_code(std::string_view source, size_t at, std::string_view closer) {
  for (char quote = 0; at < source.size(); ++at) {
    const char byte = source[at];
    if (quote == 0 && source.substr(at).starts_with(closer)) return at + closer.size();
    if (quote != 0 && byte == '\\') ++at;
    if (byte == quote || (quote == 0 && (byte == '"' || byte == '\''))) quote = quote == 0 ? byte : '\0';
  }
  return kNone;
}

std::vector<Tag> find_tags(std::string_view source) {
  std::vector<Tag> tags;
  for (size_t at = source.find('{'); at != kNone; at = source.find('{', at)) {
    const std::string_view opener = source.substr(at, 2);
    if (opener != "{%") {
      at = opener == "{#" ? source.find("#}", at) : opener == "{{" ? end_of_code(source, at, "}}") : at + 1;
      continue;
    }
    Tag tag{at, end_of_code(source, at + 2, "%}")};
    if (tag.end == kNone) break;
    const std::string_view code = stripped(source.substr(at + 2, tag.end - at - 4), "-+ \t\n");
    tag.keyword = code.substr(0, std::ranges::find_if_not(code, is_name_byte) - code.begin());
    tag.rest = stripped(code.substr(tag.keyword.size()), kSpace);
    if (!tags.empty()) {
      const size_t last_end = tags.back().end;
      const bool strips = source[last_end - 3] == '-' || source[at + 2] == '-';
      tag.follows_directly = strips ? source.find_first_not_of(kSpace, last_end) == at : last_end == at;
    }
    tags.push_back(tag);
    at = tag.end;
  }
  return tags;
}

// Whether it reads `holder.flag`, and so can change only when the loop's body does something.
bool is_outer_flag(std::string_view condition, const Tag& loop) {
  const std::string_view holder = condition.substr(0, condition.find('.'));
  const std::string_view variables = loop.rest.substr(0, loop.rest.rfind(" in"));
  return holder.size() < condition.size() && holder != "loop" && variables.find(holder) == kNone &&
         std::ranges::all_of(condition, [](char byte) { return is_name_byte(byte) || byte == '.'; });
}

struct Branching {
  size_t end = 0;  // the index of the `endif`
  bool has_others = false;
};

// `tags` begins with an `if`.
std::optional<Branching> find_branching(std::span<const Tag> tags) {
  Branching branching;
  for (int depth = 0; branching.end < tags.size(); ++branching.end) {
    const std::string_view keyword = tags[branching.end].keyword;
    if (keyword == "if" || keyword == "for") ++depth;
    if ((keyword == "endif" || keyword == "endfor") && --depth == 0) return branching;
    branching.has_others |= depth == 1 && (keyword == "elif" || keyword == "else");
  }
  return std::nullopt;
}

// What to insert, and where. `tags` begins with a `for`.
std::optional<std::pair<size_t, std::string>> early_exit(std::string_view source, std::span<const Tag> tags) {
  const std::span<const Tag> body = tags.subspan(1);
  if (body.empty() || body[0].keyword != "if" || !body[0].follows_directly) return std::nullopt;
  const std::optional<Branching> branching = find_branching(body);
  if (!branching || branching->end + 1 == body.size()) return std::nullopt;
  const Tag& after = body[branching->end + 1];
  if (after.keyword != "endfor" || !after.follows_directly) return std::nullopt;

  const std::string_view condition = body[0].rest;
  const bool is_negated = condition.starts_with("not ");
  if (!is_outer_flag(condition.substr(is_negated ? 4 : 0), tags[0])) return std::nullopt;
  const bool first_is_empty =
      body[1].follows_directly && (body[1].keyword == "elif" || body[1].keyword == "else");
  if (!is_negated && first_is_empty) return std::pair(body[0].end, "{%- break -%}");
  if (!is_negated || branching->has_others) return std::nullopt;
  // After the `endif`'s opener, so that the text before it is stripped as it was.
  const size_t end_if = source.find("endif", body[branching->end].start);
  return std::pair(end_if, "else %}{% break %}{% ");
}

}  // namespace

std::string with_early_exits(std::string_view source) {
  const std::vector<Tag> tags = find_tags(source);
  std::string rewritten(source);
  if (std::ranges::count(tags, "raw", &Tag::keyword) > 0) return rewritten;
  std::map<size_t, std::string, std::greater<>> insertions;
  for (size_t index = 0; index < tags.size(); ++index) {
    if (tags[index].keyword != "for") continue;
    if (auto exit = early_exit(source, std::span(tags).subspan(index))) insertions.insert(std::move(*exit));
  }
  for (const auto& [at, text] : insertions) rewritten.insert(at, text);
  return rewritten;
}

}  // namespace sluice::text
