// Compiles tool call and structured output grammars, with an LRU cache: an agent sends the same tools on
// every turn. Thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>

#include "chat/dialects/dialect.h"
#include "chat/schema.h"
#include "sluice/conversation.h"
#include "text/grammar.h"
#include "text/lru_cache.h"

namespace sluice::chat {

// A compiled grammar, as a matcher in its initial state. Copy the matcher to use it.
using Grammar = std::shared_ptr<const text::GrammarMatcher>;

struct GrammarOptions {
  bool disable_any_whitespace = false;
  bool disable_additional_properties = false;
  double timeout_seconds = 10;
  std::function<void(const std::string&)> warn;  // may be empty
};

class GrammarCache {
 public:
  static constexpr size_t kMaxFormatBytes = size_t{1} << 20;

  // The tokenizer and the dialect must outlive this.
  GrammarCache(const text::Tokenizer& tokenizer, const Dialect& dialect,
               std::span<const text::Token> stop_tokens, GrammarOptions options = {});

  // Each throws RequestError, naming the field.
  Grammar calls(std::span<const Tool* const> tools, bool repeats) const;
  Grammar format(const OutputFormat& format) const;
  Grammar pattern(const std::string& regex) const;

 private:
  text::GrammarMatcher compile_calls(std::span<const Tool* const> tools, bool repeats) const;
  text::GrammarMatcher compile_format(const OutputFormat& format) const;
  text::GrammarMatcher compile_schema(json::value schema, const OutputFormat& format) const;
  text::GrammarMatcher compile_structural_tag(const std::string& definition, text::Deadline deadline) const;
  void warn_once(const std::set<std::string>& relaxed) const;

  const Dialect& dialect_;
  GrammarOptions options_;
  mutable std::mutex mutex_;
  mutable std::set<std::string> warned_;
  text::GrammarCompiler compiler_;
  mutable text::LruCache<text::GrammarMatcher> cache_;
};

}  // namespace sluice::chat
