// Grammars over bytes, and the tokens they allow.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

struct SluiceGrammars;
struct SluiceMatcher;

namespace sluice::text {

// A place in a grammar. Copies are independent, and far cheaper than compiling again.
class Matcher {
 public:
  Matcher(const Matcher& other);
  Matcher(Matcher&&) = default;
  Matcher& operator=(Matcher&&) = default;

  // Sets the bits of the tokens that may come next, never a stop token's. Where the grammar leaves no choice
  // of bytes that is a single token. Throws std::runtime_error when one step costs too much.
  void allow(std::span<uint32_t> mask);
  // After false, which means that the grammar does not allow it, the matcher is of no further use.
  bool accept(Token token);
  bool accept(std::string_view bytes);

  bool may_end();
  bool must_end() const;

 private:
  friend class Grammars;
  explicit Matcher(SluiceMatcher* handle);

  std::unique_ptr<SluiceMatcher, void (*)(SluiceMatcher*)> handle_;
};

enum class GrammarKind { kLark, kRegex, kJsonSchema };

// Compiles grammars for one vocabulary, on any thread. Its tables are built at first use, so a server that
// constrains nothing pays nothing.
class Grammars {
 public:
  // No grammar produces a token of `excluded`. The tokenizer must outlive this.
  Grammars(const Tokenizer& tokenizer, std::vector<Token> excluded);

  // Throws std::runtime_error with the cause.
  Matcher compile(GrammarKind kind, std::string_view definition) const;

 private:
  const SluiceGrammars* tables() const;

  const Tokenizer& tokenizer_;
  std::vector<Token> excluded_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<SluiceGrammars> tables_;
};

}  // namespace sluice::text
