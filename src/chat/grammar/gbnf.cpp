#include "chat/grammar/gbnf.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <stdexcept>
#include <vector>

#include "chat/grammar/lark.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

constexpr size_t kMaxRules = 2000;

bool is_name_byte(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 || byte == '-' || byte == '_';
}

// Takes the next name, string, class, count or operator. Empty at the end.
std::string_view next_word(std::string_view& text) {
  for (text = trim_start(text); text.starts_with('#'); text = trim_start(text)) {
    text.remove_prefix(std::min(text.find('\n'), text.size()));
  }
  size_t size = text.starts_with("::=") ? 3 : std::min<size_t>(1, text.size());
  if (const size_t kind = std::string_view("\"[{").find(text.substr(0, 1));
      !text.empty() && kind != std::string_view::npos) {
    while (size < text.size() && text[size] != "\"]}"[kind]) size += text[size] == '\\' ? 2 : 1;
    size = std::min(size + 1, text.size());
  } else if (!text.empty() && is_name_byte(text[0])) {
    while (size < text.size() && is_name_byte(text[size])) ++size;
  }
  const std::string_view word = text.substr(0, size);
  text.remove_prefix(size);
  return word;
}

// Converts a GBNF string or character class to a regex. Letter and code point escapes are the same in both.
std::string to_pattern(std::string_view word) {
  const bool is_class = word[0] == '[';
  if (word.size() < 2 || word.back() != (is_class ? ']' : '"'))
    throw std::runtime_error("a string or class is not closed");
  std::string pattern;
  for (size_t i = 1; i + 1 < word.size(); ++i) {
    const bool escaped = word[i] == '\\';
    if (escaped) ++i;
    if (escaped && std::isalpha(static_cast<unsigned char>(word[i])) != 0) {
      pattern += {'\\', word[i]};
    } else if (is_class && !escaped && (word[i] == '-' || word[i] == '^')) {
      pattern += word[i];
    } else {
      pattern += escape_regex(word.substr(i, 1));
    }
  }
  return is_class ? "[" + pattern + "]" : "(" + pattern + ")";
}

struct Rule {
  std::vector<std::string_view> words;
  size_t number = 0;
  bool is_regular = false;
};
using Rules = std::map<std::string_view, Rule>;

Rules read_rules(std::string_view text) {
  Rules rules;
  Rule* rule = nullptr;
  for (std::string_view word = next_word(text); !word.empty(); word = next_word(text)) {
    if (std::string_view rest = text; next_word(rest) == "::=") {
      text = rest;
      rule = &rules.try_emplace(word, Rule{.number = rules.size()}).first->second;
      if (!rule->words.empty()) throw std::runtime_error("rule " + std::string(word) + " is defined twice");
    } else if (rule != nullptr) {
      rule->words.push_back(word);
    }
  }
  if (!rules.contains("root")) throw std::runtime_error("there is no rule named root");
  if (rules.size() > kMaxRules)
    throw std::runtime_error("it has more than the limit of " + std::to_string(kMaxRules) + " rules");
  return rules;
}

// A rule without recursion becomes one lexeme, which is matched many times faster.
void find_regular_rules(Rules& rules) {
  const auto is_regular = [&](std::string_view word) {
    if (!is_name_byte(word[0])) return true;
    const auto found = rules.find(word);
    if (found == rules.end()) throw std::runtime_error("rule " + std::string(word) + " is not defined");
    return found->second.is_regular;
  };
  constexpr int kMaxLexemeDepth = 16;
  for (int pass = 0; pass < kMaxLexemeDepth; ++pass) {
    std::vector<Rule*> found;
    for (auto& [name, rule] : rules) {
      if (!rule.is_regular && std::ranges::count_if(rule.words, is_regular) == std::ssize(rule.words))
        found.push_back(&rule);
    }
    for (Rule* rule : found) rule->is_regular = true;
  }
}

}  // namespace

bool is_gbnf(std::string_view grammar) {
  next_word(grammar);
  return next_word(grammar) == "::=";
}

std::string gbnf_to_lark(std::string_view grammar) {
  Rules rules = read_rules(grammar);
  find_regular_rules(rules);
  const auto name_of = [](const Rule& rule) {
    return (rule.is_regular ? "T" : "r") + std::to_string(rule.number);
  };
  Lark lark;
  for (const auto& [name, rule] : rules) {
    std::string body = "\"\"";
    for (const std::string_view word : rule.words) {
      if (is_name_byte(word[0])) {
        body += " " + name_of(rules.at(word));
      } else if (word[0] == '"' || word[0] == '[' || word == ".") {
        body += " /" + (word == "." ? "(?s:.)" : to_pattern(word)) + "/";
      } else if (word == "|" || word == "(") {
        body.append(" ").append(word).append(" \"\"");
      } else {
        body.insert(body.size() - (body.ends_with('/') && word != ")" ? 1 : 0), word);
      }
    }
    lark.add(name_of(rule), body);
  }
  return lark.with_start(name_of(rules.at("root")));
}

}  // namespace sluice::chat
