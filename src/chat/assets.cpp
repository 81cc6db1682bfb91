#include "chat/assets.h"

#include "chat/prompt/built_in_templates.h"
#include "chat/read_file.h"
#include "chat/schema.h"
#include "chat/tekken.h"
#include "chat/tiktoken.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

namespace fs = std::filesystem;

json::value read_settings(const fs::path& file) {
  std::string text = read_file(file);
  // Python's json module writes these, in lists too, though they are not valid JSON.
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
      continue;
    }
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (text.compare(at, word.size(), word) == 0) text.replace(at, word.size(), "null");
    }
  }
  std::optional<json::value> settings = trim(text).empty() ? json::object() : parse_json(text);
  if (!settings) throw std::runtime_error(file.string() + " is not valid JSON; mend it or download it again");
  return std::move(*settings);
}

void read_special_tokens(const json::value& settings, Assets& assets) {
  if (!settings.is_object()) return;
  for (const auto& [key, value] : settings.get_object()) {
    const std::string_view token_text =
        value.is_string() ? value.get_string() : string_member(value, "content");
    if (key.ends_with("_token") && !token_text.empty()) assets.special_tokens.emplace(key, token_text);
  }
}

void read_templates(const json::value& settings, Assets& assets) {
  if (const auto only = string_member(settings, "chat_template"); !only.empty()) assets.chat_template = only;
  if (const json::array* named = array_member(settings, "chat_template")) {
    for (const json::value& entry : *named) {
      const std::string_view name = string_member(entry, "name");
      if (name == "default") assets.chat_template = string_member(entry, "template");
      if (name == "tool_use") assets.tool_template = string_member(entry, "template");
    }
  }
}

void read_stop_tokens(const json::value& settings, Assets& assets) {
  const json::value* ids = member(settings, "eos_token_id");
  if (ids == nullptr) return;
  for (const json::value& id : ids->is_array() ? ids->get_array() : json::array(1, *ids)) {
    if (id.is_int64()) assets.stop_tokens.push_back(static_cast<Token>(id.get_int64()));
  }
}

Assets read_configs(const fs::path& folder) {
  Assets assets;
  const json::value tokenizer_config = read_settings(folder / "tokenizer_config.json");
  read_special_tokens(tokenizer_config, assets);
  read_special_tokens(read_settings(folder / "special_tokens_map.json"), assets);

  read_templates(read_settings(folder / "chat_template.json"), assets);
  read_templates(tokenizer_config, assets);
  if (std::string own = read_file(folder / "chat_template.jinja"); !own.empty())
    assets.chat_template = std::move(own);
  if (std::string own = read_file(folder / "additional_chat_templates/tool_use.jinja"); !own.empty())
    assets.tool_template = std::move(own);

  read_stop_tokens(read_settings(folder / "generation_config.json"), assets);
  const json::value config = read_settings(folder / "config.json");
  assets.model_type = string_member(config, "model_type");
  if (assets.stop_tokens.empty()) {
    read_stop_tokens(config, assets);
    if (const json::value* text_config = member(config, "text_config"))
      read_stop_tokens(*text_config, assets);
  }
  return assets;
}

// Mistral's file stands in for a tokenizer.json, a chat template or both.
void read_tekken(const fs::path& file, Assets& assets) {
  const bool needs_tokenizer = assets.tokenizer_json.empty();
  if ((!needs_tokenizer && !assets.chat_template.empty()) || !fs::exists(file)) return;
  const json::value tekken = read_settings(file);
  try {
    if (needs_tokenizer) assets.tokenizer_json = tekken_to_tokenizer_json(tekken);
    if (assets.chat_template.empty()) use_mistral_template(tekken_version(tekken), assets);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(file.string() + " cannot be used: " + error.what());
  }
  assets.special_tokens.insert({{"bos_token", "<s>"}, {"eos_token", "</s>"}});
}

// Empty if there is none.
fs::path tiktoken_file(const fs::path& folder) {
  if (fs::exists(folder / "tiktoken.model")) return folder / "tiktoken.model";
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().extension() == ".tiktoken") return entry.path();
  }
  return {};
}

void read_tiktoken(const fs::path& file, Assets& assets) {
  const std::string ranks = read_file(file);
  const json::value config = read_settings(file.parent_path() / "tokenizer_config.json");
  try {
    assets.tokenizer_json = tiktoken_to_tokenizer_json(ranks, config, assets.model_type);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(file.string() + " cannot be used: " + error.what());
  }
}

}  // namespace

Assets read_assets(const fs::path& folder) {
  std::string tokenizer_json = read_file(folder / "tokenizer.json");
  if (tokenizer_json.empty() && !fs::exists(folder / "tekken.json") && tiktoken_file(folder).empty()) {
    throw std::runtime_error("there is no tokenizer.json in " + folder.string() +
                             "; name a model that has one with --tokenizer");
  }
  Assets assets = read_configs(folder);
  assets.tokenizer_json = std::move(tokenizer_json);
  read_tekken(folder / "tekken.json", assets);
  if (assets.tokenizer_json.empty()) read_tiktoken(tiktoken_file(folder), assets);
  return assets;
}

bool has_tokenizer(const fs::path& folder) {
  return fs::exists(folder / "tokenizer.json") || fs::exists(folder / "tekken.json") ||
         !tiktoken_file(folder).empty();
}

Assets read_assets_without_tokenizer(const fs::path& folder) { return read_configs(folder); }

std::string read_template_argument(const std::string& value) {
  if (std::string text = read_file(value); !trim(text).empty()) return text;
  if (value.find('{') != std::string::npos) return value;
  throw std::runtime_error("--chat-template: \"" + value +
                           "\" is neither a file with a template in it nor a template");
}

}  // namespace sluice::chat
