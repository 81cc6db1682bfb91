// A checkpoint's tokenizer, chat template and stop tokens.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace sluice::chat {

using text::Token;

struct Assets {
  std::string tokenizer_json;
  std::string chat_template;                          // empty for a base model
  std::string tool_template;                          // used instead when tools are offered, if not empty
  std::map<std::string, std::string> special_tokens;  // the template's "bos_token", "eos_token" and so on
  std::vector<Token> stop_tokens;                     // in addition to "eos_token" and the dialect's
  std::string model_type;                             // from config.json; may be empty
  bool sorts_tool_results = false;                    // by the order of their calls, for a built-in template
};

// Reads tokenizer.json (or tekken.json, or a tiktoken file), tokenizer_config.json, special_tokens_map.json,
// chat_template.jinja (or .json), generation_config.json and config.json; only the first must exist. Throws
// std::runtime_error with one line.
Assets read_assets(const std::filesystem::path& folder);
bool has_tokenizer(const std::filesystem::path& folder);

// The same, with no `tokenizer_json`. No file must exist.
Assets read_assets_without_tokenizer(const std::filesystem::path& folder);

// The value of --chat-template: a file's name or the template itself.
std::string read_template_argument(const std::string& value);

}  // namespace sluice::chat
