#include "hub/hub.h"

#include <algorithm>
#include <array>

#include "checkpoint/paths.h"
#include "checkpoint/shard_index.h"
#include "hub/repository.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

// Repositories also hold training logs and the same weights in other formats, which can be far larger.
constexpr auto kConfigFiles = std::to_array<std::string_view>(
    {"config.json", "generation_config.json", "hf_quant_config.json", "quantize_config.json",
     "quant_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
     "chat_template.json", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
     "preprocessor_config.json", "processor_config.json", "adapter_config.json"});

// Names and extensions, in order of preference. They are megabytes long, and no check of the model needs
// them.
constexpr auto kTokenizerFiles =
    std::to_array<std::string_view>({"tokenizer.json", "tekken.json", "tiktoken.model", ".tiktoken"});

// sentence-transformers keeps each later module in a folder such as 1_Pooling or 2_Dense.
bool is_module_file(const std::string& name) {
  return std::isdigit(static_cast<unsigned char>(name.front())) != 0 && name.find('_') == 1 &&
         (name.ends_with("/config.json") || name.ends_with("_Dense/model.safetensors"));
}

std::vector<std::string> weight_files(const Repository& repository) {
  const std::vector<std::string>& files = repository.files();
  if (std::ranges::count(files, checkpoint::kSingleWeightsFile) > 0)
    return {std::string(checkpoint::kSingleWeightsFile)};
  if (std::ranges::count(files, checkpoint::kShardIndexFile) > 0) {
    repository.fetch(std::string(checkpoint::kShardIndexFile));
    const std::set<std::string> shards =
        checkpoint::ShardIndex(repository.folder() / checkpoint::kShardIndexFile).files();
    return {shards.begin(), shards.end()};
  }
  std::vector<std::string> weights;
  std::ranges::copy_if(files, std::back_inserter(weights), [](const std::string& name) {
    return name.ends_with(".safetensors") && name.find('/') == std::string::npos;
  });
  return weights;
}

void fetch_tokenizer(const Repository& repository) {
  for (const std::string_view kind : kTokenizerFiles) {
    const auto found = std::ranges::find_if(repository.files(), [&](const std::string& name) {
      return name == kind || (name.find('/') == std::string::npos && fs::path(name).extension() == kind);
    });
    if (found == repository.files().end()) continue;
    repository.fetch(*found);
    return;
  }
}

}  // namespace

fs::path locate_model(const std::string& model, const HubOptions& options) {
  std::error_code error;
  if (fs::exists(checkpoint::expand_home(model), error)) return checkpoint::expand_home(model);

  const Repository repository(model, options);
  const std::vector<std::string> weights =
      options.weights ? weight_files(repository) : std::vector<std::string>();
  if (options.weights && weights.empty()) {
    if (!repository.offline_cause().empty()) throw ModelUnavailable(repository.offline_cause());
    const bool has_gguf = std::ranges::any_of(
        repository.files(), [](const std::string& name) { return name.ends_with(".gguf"); });
    throw std::runtime_error(model + " has no safetensors weights; " +
                             (has_gguf ? "name one of its GGUF files, as in " + model + ":Q4_K_M"
                                       : "choose a release that has them"));
  }
  for (const std::string& name : repository.files()) {
    if (std::ranges::count(kConfigFiles, name) > 0 || name.ends_with(".jinja") || is_module_file(name))
      repository.fetch(name);
  }
  if (!repository.approves(weights, "")) return {};
  fetch_tokenizer(repository);
  repository.fetch(weights);
  repository.record_revision();
  return repository.folder();
}

fs::path fetch_files(const std::string& id, const FileChooser& choose, const HubOptions& options) {
  const Repository repository(id, options);
  const std::vector<std::string> chosen = choose(repository.files());
  for (const std::string& name : chosen) {
    if (std::ranges::count(repository.files(), name) == 0) {
      if (!repository.offline_cause().empty()) throw ModelUnavailable(repository.offline_cause());
      throw ModelUnavailable(id + " has no file " + net::excerpt(name) + "; check the name");
    }
  }
  if (!chosen.empty() && !repository.approves(chosen, chosen.front())) return {};
  repository.fetch(chosen);
  repository.record_revision();
  return repository.folder();
}

}  // namespace sluice::hub
