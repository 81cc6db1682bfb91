// Fill-in-the-middle (FIM): a code model writes what belongs between a prefix and a suffix. The format is
// recognised by the tokens in the vocabulary.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chat/prompt/escaper.h"
#include "sluice/generate_request.h"

namespace sluice::chat {

class InfillFormat {
 public:
  InfillFormat(const text::Tokenizer& tokenizer, const Dialect& dialect, bool escapes);

  bool is_supported() const { return suffix_token_.has_value(); }
  // The result contains the Escaper's marks. Throws RequestError if the model has no FIM tokens.
  std::string render(const TextInput& input) const;
  // The tokens that end the output. Empty unless `prompt` is a FIM prompt, whoever wrote it.
  std::span<const text::Token> ends(std::span<const text::Token> prompt) const;

 private:
  std::string other_files(const TextInput& input) const;

  std::string_view prefix_;
  std::string_view suffix_;
  std::string_view middle_;
  bool suffix_first_ = false;
  std::string_view repository_;
  std::string_view file_separator_;
  std::optional<text::Token> suffix_token_;
  std::vector<text::Token> ends_;
  std::optional<Escaper> escaper_;
};

}  // namespace sluice::chat
