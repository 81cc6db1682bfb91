#include "llm/loading/model_files.h"

#include <fmt/core.h>

#include <thread>

#include "base/log.h"
#include "base/log_format.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_tokenizer.h"
#include "hub/gguf_source.h"
#include "hub/hub.h"
#include "llm/loading/dummy_tokenizer.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

// The hub's own reports are plain lines, which would break a JSON log.
void report_to_log(hub::HubOptions& hub) {
  hub.on_progress = [](const hub::DownloadProgress& progress) {
    if (progress.done == progress.total)
      log::info(fmt::format("downloaded {}: {} bytes", progress.file, progress.total));
  };
  hub.pause = [](std::chrono::seconds length, const std::string& cause) {
    log::warning(fmt::format("trying again in {} s ({})", length.count(), cause));
    std::this_thread::sleep_for(length);
  };
}

}  // namespace

std::filesystem::path locate(const std::string& model, const std::string& revision, bool weights,
                             const ModelConfig& config,
                             std::function<bool(const hub::PendingDownload&)> approve) {
  hub::HubOptions hub = hub::HubOptions::from_environment();
  if (log::uses_json()) report_to_log(hub);
  hub.revision = revision;
  hub.weights = weights && !has_dummy_weights(config);
  hub.approve = std::move(approve);
  if (weights && !hub.weights && hub::is_gguf(model))
    throw ConfigError(
        "--load-format dummy makes weights from a config.json, which a GGUF file lacks; name the original "
        "model");
  if (!config.download_dir.empty()) hub.cache = config.download_dir;
  if (!config.hf_token.empty()) hub.token = config.hf_token;
  return hub::is_gguf(model) ? hub::locate_gguf(model, hub) : hub::locate_model(model, hub);
}

bool has_dummy_weights(const ModelConfig& config) {
  return config.load_format == ModelConfig::LoadFormat::kDummy;
}

models::WeightSource weight_source(const ModelConfig& config) {
  return has_dummy_weights(config) ? models::WeightSource::kDummy : models::WeightSource::kFiles;
}

TextFiles read_text_files(const std::filesystem::path& model, const std::filesystem::path& tokenizer,
                          const ModelConfig& config) {
  TextFiles files;
  if (std::filesystem::is_directory(tokenizer)) {
    files.assets = has_dummy_weights(config) && !chat::has_tokenizer(tokenizer)
                       ? dummy_assets(tokenizer)
                       : chat::read_assets(tokenizer);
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
