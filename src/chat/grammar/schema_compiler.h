// Compiles JSON schemas as zod and pydantic write them. What llguidance does not implement is rewritten into
// what it does, or else relaxed.
#pragma once

#include <set>
#include <string>

#include "chat/schema.h"
#include "text/grammar.h"

namespace sluice::chat {

// For one request. Methods throw std::runtime_error with the cause, or text::GrammarTimeout.
class SchemaCompiler {
 public:
  SchemaCompiler(const text::GrammarCompiler& compiler, text::Deadline deadline)
      : compiler_(compiler), deadline_(deadline) {}

  // Also removes annotations, so that schemas which differ only in those share a rule.
  void rewrite(json::value& schema);
  // Takes a rewritten schema, and leaves in it only what could be compiled.
  text::GrammarMatcher compile(json::value& schema, bool allows_whitespace);

  // The keywords that are not enforced in full.
  const std::set<std::string>& relaxed() const { return relaxed_; }

 private:
  void rewrite_pattern(json::object& schema);
  void rewrite_property_names(json::object& schema, const json::value& root);
  void rewrite_pattern_properties(json::value& schema);
  bool matches_only(std::string_view pattern, const std::vector<std::string>& names,
                    std::vector<std::string>& matched) const;

  std::optional<std::string> failure(const json::object& schema) const;
  void relax_scalar(json::object& schema);
  void relax_pattern_properties(json::object& schema);

  const text::GrammarCompiler& compiler_;
  text::Deadline deadline_;
  std::set<std::string> relaxed_;
  size_t copied_bytes_ = 0;
};

// Closes each object that lists its properties and does not say whether it takes others.
void forbid_additional_properties(json::value& schema);

// Shortens llguidance's error, which goes on to quote the grammar.
std::string cause_of(const std::exception& error);

}  // namespace sluice::chat
