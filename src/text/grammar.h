// The structured output backend: compiles grammars with llguidance, and computes token bitmasks.
#pragma once

#include <chrono>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

struct SluiceGrammars;
struct SluiceMatcher;

namespace sluice::text {

// The state of a match against a compiled grammar (llguidance). Copies are independent, and far cheaper than
// compiling again.
class GrammarMatcher {
 public:
  GrammarMatcher(const GrammarMatcher& other);
  GrammarMatcher(GrammarMatcher&&) = default;
  GrammarMatcher& operator=(GrammarMatcher&&) = default;

  // ORs the allowed next tokens into the grammar bitmask; stop tokens are never set. Where the grammar forces
  // the next bytes, exactly one token is set, which enables jump-forward decoding. Throws std::runtime_error
  // when computing the bitmask exceeds llguidance's limits.
  void fill_bitmask(std::span<uint32_t> mask);
  // Both return false if the grammar rejects the input, after which the matcher must not be used.
  bool accept(Token token);
  bool accept(std::string_view bytes);

  bool is_accepting();
  bool is_terminated() const;

 private:
  friend class GrammarCompiler;
  explicit GrammarMatcher(SluiceMatcher* handle);

  std::unique_ptr<SluiceMatcher, void (*)(SluiceMatcher*)> handle_;
};

enum class GrammarKind { kLark, kRegex, kJsonSchema };

using Deadline = std::chrono::steady_clock::time_point;

class GrammarTimeout : public std::runtime_error {
 public:
  GrammarTimeout() : std::runtime_error("compiling it takes longer than the limit") {}
};

// Compiles grammars for one vocabulary. Thread-safe. The token trie is built on first use, so a server that
// never uses structured output pays nothing.
class GrammarCompiler {
 public:
  // No grammar produces a token of `excluded`. The tokenizer must outlive this.
  GrammarCompiler(const Tokenizer& tokenizer, std::vector<Token> excluded);

  // The time `seconds` from when the trie is ready.
  Deadline deadline_in(double seconds) const;
  // Throws std::runtime_error with the cause, or GrammarTimeout.
  GrammarMatcher compile(GrammarKind kind, std::string_view definition, Deadline deadline) const;
  GrammarMatcher compile(GrammarKind kind, std::string_view definition) const;

 private:
  // llguidance cannot be interrupted, so a compile that misses its deadline runs on until its own limits end
  // it. The destructor waits for those.
  struct Overdue {
    size_t definition_hash;
    std::future<GrammarMatcher> result;
  };

  void check_overdue(size_t definition_hash) const;
  const SluiceGrammars* tables() const;

  const Tokenizer& tokenizer_;
  std::vector<Token> excluded_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<SluiceGrammars> tables_;
  mutable std::vector<Overdue> overdue_;
};

}  // namespace sluice::text
