// Writes a grammar in llguidance's dialect of Lark.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace sluice::chat {

class Lark {
 public:
  // Both return the name of a definition with this body. Identical bodies share one definition.
  std::string rule(const std::string& body) { return define("r", body); }
  std::string terminal(const std::string& body) { return define("T", body); }
  // For a definition that refers to itself.
  std::string new_name() { return "r" + std::to_string(count_++); }
  void add(std::string_view name, std::string_view body);

  size_t size() const { return text_.size(); }
  std::string with_start(std::string_view body) const;

 private:
  std::string define(std::string_view prefix, const std::string& body);

  std::string text_;
  std::unordered_map<std::string, std::string> names_;
  int count_ = 0;
};

// Exactly `text`, as one lexeme.
std::string literal(std::string_view text);
// Exactly `marker`. Leading white space becomes separate lexemes, because the lexer does not backtrack out of
// a lexeme that shares a prefix with another.
std::string exactly(std::string_view marker);
std::string any_of(const std::vector<std::string>& choices);

// For use between slashes, or as a whole pattern.
std::string escape_regex(std::string_view text);
// A pattern as a lexeme.
std::string between_slashes(std::string_view pattern);

}  // namespace sluice::chat
