// tokenizer.ggml.pre only names a pre-tokenizer, so the reader must know its regexes.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::checkpoint {

struct PreTokenizer {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // each splits the pieces of the one before; none for GPT-2's
  bool splits_digits = false;
  bool normalizes_nfc = false;
  bool ignore_merges = false;  // a word that is a token is not built from merges
  bool adds_bos = false;       // where the file does not say
};

std::optional<PreTokenizer> find_pre_tokenizer(std::string_view name);

}  // namespace sluice::checkpoint
