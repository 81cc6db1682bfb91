#include "chat/grammar/structural_tag.h"

#include <algorithm>
#include <boost/json/serialize.hpp>
#include <stdexcept>
#include <utility>
#include <vector>

#include "chat/grammar/gbnf.h"
#include "chat/grammar/lark.h"

namespace sluice::chat {
namespace {

using Strings = std::vector<std::string>;

constexpr size_t kMaxPatternBytes = size_t{64} << 10;

const json::value& required(const json::value& format, std::string_view key) {
  const json::value* value = member(format, key);
  if (value == nullptr) throw std::runtime_error("a part has no `" + std::string(key) + "`");
  return *value;
}

std::string text_of(const json::value& format, std::string_view key) {
  if (!required(format, key).is_string())
    throw std::runtime_error("`" + std::string(key) + "` must be a string");
  return std::string(string_member(format, key));
}

const json::array& list_of(const json::value& format, std::string_view key) {
  const json::array* list = required(format, key).if_array();
  if (list == nullptr || list->empty())
    throw std::runtime_error("`" + std::string(key) + "` must be an array of at least one item");
  return *list;
}

// A string or a list of them, without any that is empty.
Strings strings_of(const json::value& format, std::string_view key) {
  Strings strings;
  const json::value* given = member(format, key);
  if (given == nullptr || given->is_null()) return strings;
  for (const json::value& item : given->is_array() ? given->get_array() : json::array(1, *given)) {
    if (!item.is_string()) throw std::runtime_error("`" + std::string(key) + "` must hold strings");
    if (!item.get_string().empty()) strings.emplace_back(item.get_string());
  }
  return strings;
}

bool is_set(const json::value& format, std::string_view key) {
  return member(format, key) != nullptr && *member(format, key) == true;
}

std::string one_of(const Strings& strings) {
  Strings literals(strings.size());
  std::ranges::transform(strings, literals.begin(), [](const std::string& text) { return exactly(text); });
  return strings.empty() ? "" : any_of(literals);
}

class Converter {
 public:
  explicit Converter(const PrepareSchema& prepare) : prepare_(prepare) {}

  std::string grammar(const json::value& format) { return lark_.with_start(convert(format, {})); }

 private:
  // An expression for `format`, and then one of `ends` if there are any. Free text needs to know where it
  // ends.
  std::string convert(const json::value& format, const Strings& ends) {
    const std::string type = member(format, "type") == nullptr && member(format, "begin") != nullptr
                                 ? "tag"
                                 : text_of(format, "type");
    if (type == "any_text") return text_until(ends, strings_of(format, "excludes"));
    if (type == "triggered_tags") return lark_.rule(triggered_tags(format, ends));
    if (type == "sequence") return lark_.rule(sequence(list_of(format, "elements"), ends));
    if (type != "or") return lark_.rule(bounded(type, format) + " " + one_of(ends));
    Strings choices;
    for (const json::value& element : list_of(format, "elements")) choices.push_back(convert(element, ends));
    return lark_.rule(any_of(choices));
  }

  std::string bounded(const std::string& type, const json::value& format) {
    if (type == "const_string") return literal(text_of(format, "value"));
    if (type == "tag") return tag(format, 0);
    if (type == "regex") return between_slashes(counted(text_of(format, "pattern")));
    if (type == "grammar") {
      const std::string grammar = counted(text_of(format, "grammar"));
      return "%lark {\n" + (is_gbnf(grammar) ? gbnf_to_lark(grammar) : grammar) + "\n}";
    }
    if (type == "json_schema") {
      if (const std::string_view style = string_member(format, "style"); !style.empty() && style != "json")
        throw std::runtime_error("the style " + literal(style) + " is not supported");
      json::value schema = required(format, "json_schema");
      if (!limit_patterns(schema, pattern_bytes_left_))
        throw std::runtime_error("its patterns are over 64 KiB");
      return lark_.rule("%json " + json::serialize(prepare_(std::move(schema))));
    }
    if (type == "tags_with_separator") {
      Strings tags;
      for (const json::value& each : list_of(format, "tags")) tags.push_back(tag(each, 0));
      std::string list = lark_.rule(any_of(tags));
      if (!is_set(format, "stop_after_first"))
        list += " (" + literal(text_of(format, "separator")) + " " + list + ")*";
      return is_set(format, "at_least_one") ? list : "(" + list + ")?";
    }
    if (type != "optional" && type != "star" && type != "plus" && type != "repeat")
      throw std::runtime_error("the type " + literal(type) + " is not supported");
    const std::string content = convert(required(format, "content"), {});
    if (type != "repeat") return content + (type == "optional" ? "?" : type == "star" ? "*" : "+");
    const std::optional<int64_t> max = count_member(format, "max");
    return content + "{" + std::to_string(count_member(format, "min").value_or(0)) + "," +
           (max >= 0 ? std::to_string(*max) : "") + "}";
  }

  std::string counted(std::string pattern) {
    if (pattern.size() > pattern_bytes_left_) throw std::runtime_error("its patterns are over 64 KiB");
    pattern_bytes_left_ -= pattern.size();
    return pattern;
  }

  // Without the first `skipped` bytes of its beginning.
  std::string tag(const json::value& format, size_t skipped) {
    const json::value* schema = member(format, "schema");
    const json::value content = member(format, "content") != nullptr || schema == nullptr
                                    ? required(format, "content")
                                    : json::value{{"type", "json_schema"}, {"json_schema", *schema}};
    required(format, "end");
    return exactly(text_of(format, "begin").substr(skipped)) + convert(content, strings_of(format, "end"));
  }

  // A string or a tag's beginning ends whatever is before it.
  std::string sequence(const json::array& elements, const Strings& ends) {
    std::string out;
    bool is_begun = false;  // the element before has taken this one's first string
    for (size_t at = 0; at < elements.size(); ++at) {
      const bool is_last = at + 1 == elements.size();
      const json::value& element = elements[at];
      if (std::exchange(is_begun, false)) {
        if (string_member(element, "type") == "tag")
          out += tag(element, string_member(element, "begin").size());
        out.append(" ").append(is_last ? one_of(ends) : "");
        continue;
      }
      const Strings next = is_last
                               ? ends
                               : strings_of(elements[at + 1],
                                            member(elements[at + 1], "begin") != nullptr ? "begin" : "value");
      const std::string_view type = string_member(element, "type");
      if (!is_last && next.empty() && (type == "any_text" || type == "triggered_tags"))
        throw std::runtime_error("free text must be last, or be followed by a const_string or a tag");
      is_begun = !is_last && !next.empty();
      out.append(" ").append(convert(element, next));
    }
    return out;
  }

  // A lazy lexeme ends at its first match.
  std::string text_until(const Strings& ends, const Strings& excludes) {
    const auto pattern = [](const Strings& strings) {
      std::string joined;
      for (const std::string& text : strings)
        joined.append(joined.empty() ? "" : "|").append(escape_regex(text));
      return "(" + joined + ")";
    };
    std::string text = "/(?s:.*)/";
    if (!excludes.empty()) text = "(" + text + " & ~/(?s:.*)" + pattern(excludes) + "(?s:.*)/)";
    if (ends.empty()) return lark_.terminal(text);
    std::string name = lark_.new_name();
    lark_.add(name + "[lazy]", text + " /" + pattern(ends) + "/");
    return name;
  }

  std::string triggered_tags(const json::value& format, const Strings& ends) {
    const Strings triggers = strings_of(format, "triggers");
    const Strings excludes = strings_of(format, "excludes");
    std::vector<Strings> rests(triggers.size());
    for (const json::value& each :
         list_of(format, member(format, "structures") != nullptr ? "structures" : "tags")) {
      const std::string begin = text_of(each, "begin");
      const auto trigger =
          std::ranges::find_if(triggers, [&](const std::string& text) { return begin.starts_with(text); });
      if (trigger == triggers.end()) throw std::runtime_error("no trigger starts the tag " + literal(begin));
      rests[trigger - triggers.begin()].push_back(tag(each, trigger->size()));
    }
    Strings at_once;
    Strings after_text;
    for (size_t index = 0; index < triggers.size(); ++index) {
      if (rests[index].empty()) continue;
      const std::string rest = lark_.rule(any_of(rests[index]));
      at_once.push_back(literal(triggers[index]).append(" ").append(rest));
      after_text.push_back(text_until({triggers[index]}, excludes).append(" ").append(rest));
    }
    const std::string first = is_set(format, "at_least_one") ? any_of(at_once) : "";
    const std::string later = lark_.rule(any_of(after_text));
    if (!is_set(format, "stop_after_first")) return first + " " + later + "* " + text_until(ends, excludes);
    return first.empty() ? later + " " + one_of(ends) + " | " + text_until(ends, excludes)
                         : first + " " + one_of(ends);
  }

  const PrepareSchema& prepare_;
  Lark lark_;
  size_t pattern_bytes_left_ = kMaxPatternBytes;
};

}  // namespace

std::string structural_tag_to_lark(const json::value& tag, const PrepareSchema& prepare) {
  if (member(tag, "structures") == nullptr) return Converter(prepare).grammar(required(tag, "format"));
  json::value format = tag;
  format.get_object()["type"] = "triggered_tags";
  return Converter(prepare).grammar(format);
}

}  // namespace sluice::chat
