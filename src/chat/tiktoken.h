// tiktoken's vocabularies, which some publishers ship in place of a tokenizer.json.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "chat/schema.h"

namespace sluice::chat {

struct TiktokenVocabulary {
  struct Added {
    int64_t id = 0;
    std::string text;
    bool special = true;
  };

  std::string_view pattern;         // splits a text into words
  int64_t first_id = 0;             // of `tokens`
  std::vector<std::string> tokens;  // the bytes of each, by rank
  std::vector<Added> added;
};

// All throw std::runtime_error with the cause.

std::string token_from_base64(std::string_view text);
// The content of a tokenizer.json that gives the same ids.
json::object to_tokenizer(const TiktokenVocabulary& vocabulary);
// `ranks` is the text of a tiktoken.model: on each line, a token in base64 and its rank.
std::string tiktoken_to_tokenizer_json(std::string_view ranks, const json::value& tokenizer_config,
                                       std::string_view model_type);

}  // namespace sluice::chat
