// Converts a GGUF file's tokenizer, chat template and sampling defaults to their Hugging Face formats.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace sluice::checkpoint {

struct GgufText {
  std::string tokenizer_json;
  std::string chat_template;  // empty for none, like the next
  std::string tool_template;
  std::map<std::string, std::string> special_tokens;  // "bos_token", "eos_token" and so on
  std::vector<int32_t> stop_tokens;
  std::string generation_config;  // the sampling defaults, as the text of a generation_config.json
};

// Throws std::runtime_error with one line that names the cause and the remedy.
GgufText read_gguf_text(const std::filesystem::path& file);

}  // namespace sluice::checkpoint
