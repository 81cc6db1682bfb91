#include "llm/loading/model_files.h"

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_tokenizer.h"
#include "hub/gguf_source.h"
#include "hub/hub.h"

namespace sluice::llm {

std::filesystem::path locate(const std::string& model, const std::string& revision, bool weights,
                             const ModelConfig& config) {
  hub::HubOptions hub = hub::HubOptions::from_environment();
  hub.revision = revision;
  hub.weights = weights;
  if (!config.download_dir.empty()) hub.cache = config.download_dir;
  if (!config.hf_token.empty()) hub.token = config.hf_token;
  return hub::is_gguf(model) ? hub::locate_gguf(model, hub) : hub::locate_model(model, hub);
}

TextFiles read_text_files(const std::filesystem::path& model, const std::filesystem::path& tokenizer) {
  TextFiles files;
  if (std::filesystem::is_directory(tokenizer)) {
    files.assets = chat::read_assets(tokenizer);
  } else {
    checkpoint::GgufText text = checkpoint::read_gguf_text(tokenizer);
    files = {{std::move(text.tokenizer_json), std::move(text.chat_template), std::move(text.tool_template),
              std::move(text.special_tokens), std::move(text.stop_tokens)},
             std::move(text.generation_config)};
  }
  const std::filesystem::path& folder = std::filesystem::is_directory(model) ? model : tokenizer;
  if (std::filesystem::is_directory(folder)) {
    files.generation_config = checkpoint::read_text(folder / "generation_config.json").value_or("");
  }
  return files;
}

std::string weights_fingerprint(const std::filesystem::path& location) {
  return std::filesystem::is_directory(location) ? checkpoint::fingerprint(location)
                                                 : hub::gguf_fingerprint(location);
}

}  // namespace sluice::llm
