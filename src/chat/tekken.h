// Mistral's tekken.json: a tiktoken vocabulary, after a block of special tokens.
#pragma once

#include <string>

#include "chat/schema.h"

namespace sluice::chat {

// Both throw std::runtime_error with the cause.
std::string tekken_to_tokenizer_json(const json::value& tekken);
// 13 for "v13". It names the prompt format too.
int tekken_version(const json::value& tekken);

}  // namespace sluice::chat
