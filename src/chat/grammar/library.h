// Compiles the grammars that requests need, and keeps the recent ones: an agent sends the same tools on every
// turn. Any thread may use it.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "chat/dialects/dialect.h"
#include "sluice/conversation.h"
#include "text/grammar.h"
#include "text/recent.h"

namespace sluice::chat {

// At the grammar's start; copy it to use it.
using Grammar = std::shared_ptr<const text::Matcher>;

class GrammarLibrary {
 public:
  static constexpr size_t kLargestFormat = size_t{1} << 20;

  // The tokenizer and the dialect must outlive this.
  GrammarLibrary(const text::Tokenizer& tokenizer, const Dialect& dialect,
                 std::span<const text::Token> stop_tokens);

  // Each throws RequestError, naming the field.
  Grammar calls(std::span<const Tool* const> tools, bool repeats) const;
  Grammar format(const OutputFormat& format) const;
  Grammar pattern(const std::string& regex) const;

 private:
  text::Matcher compile_calls(std::span<const Tool* const> tools, bool repeats) const;
  text::Matcher compile_format(const OutputFormat& format) const;

  const Dialect& dialect_;
  text::Grammars grammars_;
  mutable text::Recent<text::Matcher> recent_;
};

}  // namespace sluice::chat
