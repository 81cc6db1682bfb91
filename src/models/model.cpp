#include "models/model.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf.h"
#include "models/families/family.h"
#include "models/gguf_model.h"
#include "models/safetensors_weights.h"

namespace sluice::models {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOtherModel = "use a model of a supported family";

// Finds the family that lists `config`'s value for `key` among its `names`, and sets the model's type.
Family find_family(Config& config, std::string_view key, std::vector<std::string_view> Family::* names) {
  const std::string name = config.word(key);
  std::string known;
  for (const auto make : kFamilies) {
    Family family = make();
    const std::vector<std::string_view>& list = family.*names;
    if (const auto found = std::ranges::find(list, name); found != list.end()) {
      config.set_word("model_type", family.types[found - list.begin()]);
      return family;
    }
    for (const std::string_view other : list) known += (known.empty() ? "" : ", ") + std::string(other);
  }
  config.refuse(key, "one of " + known, kOtherModel);
}

// A classifier or an encoder has its family's type and most of its tensors, but no use as a generator.
void require_generator(const Config& config) {
  const std::vector<std::string> architectures = config.words("architectures");
  const auto generates = [](const std::string& name) {
    return name.ends_with("forcausallm") || name.ends_with("forconditionalgeneration") ||
           name.ends_with("lmheadmodel");
  };
  if (architectures.empty() || std::ranges::any_of(architectures, generates)) return;
  config.refuse("architectures", "a model that generates text", kOtherModel);
}

void apply_overrides(const LoadOptions& options, Config& config) {
  if (options.config_overrides.empty()) return;
  const Config overrides(options.config_overrides, "--hf-overrides");
  config.override_with(overrides);
  config.override_with(overrides.child("text_config"));
  // The newer place for it would otherwise win over the override.
  if (Config parameters = config.child("rope_parameters"); parameters.has("rope_theta")) {
    parameters.copy("rope_theta", overrides, "rope_theta");
    config.set_child("rope_parameters", parameters);
  }
}

Model build(const Family& family, Config config, const Weights& weights, const LoadOptions& options) {
  config.default_to(Config(family.defaults, "the family's defaults"));
  Builder builder(config, weights, options.context);
  try {
    family.build(builder);
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(config.source() + " describes a model whose parts do not fit (" + error.what() +
                             "); correct it or download the model again");
  }
  return {
      .graph = std::move(builder.graph),
      .type = config.word("model_type"),
      .max_context = builder.max_context > 0 ? builder.max_context : config.size("max_position_embeddings"),
      .stop_tokens = family.stop_tokens};
}

Model load_folder(const fs::path& folder, const LoadOptions& options) {
  const auto text = checkpoint::read_text(folder / "config.json");
  if (!text) {
    throw std::runtime_error(folder.string() +
                             " has no config.json; give a model's folder, a GGUF file or a hub id");
  }
  const Config whole(*text, (folder / "config.json").string());
  Config config = whole;
  if (whole.has("text_config")) {
    config = whole.child("text_config");
    for (const char* key : {"tie_word_embeddings", "architectures"}) config.copy(key, whole, key);
    if (!config.has("model_type")) config.set_word("model_type", whole.word("model_type") + "_text");
  }
  apply_overrides(options, config);
  const Family family = find_family(config, "model_type", &Family::types);
  require_generator(config);
  const Quantization quantization = read_quantization(folder, whole);
  Model model =
      build(family, config, *safetensors_weights(checkpoint::open_weights(folder), quantization), options);
  model.quantization = quantization.method;
  return model;
}

Model load_gguf(const fs::path& path, const LoadOptions& options) {
  const checkpoint::GgufFile file(path);
  Config general("{}", file.name());
  general.set_word("general.architecture", file.at("general.architecture").text());
  const Family family = find_family(general, "general.architecture", &Family::gguf_architectures);
  Config config = gguf_config(file);
  config.copy("model_type", general, "model_type");
  if (!config.flag("attention.causal", true))
    config.refuse("attention.causal", "true", "use a model that generates text");
  const auto weights = gguf_weights(file);
  family.adapt_gguf(config, *weights);
  apply_overrides(options, config);
  Model model = build(family, config, *weights, options);
  model.quantization = "gguf";
  return model;
}

}  // namespace

Model load(const fs::path& path, const LoadOptions& options) {
  return fs::is_regular_file(path) ? load_gguf(path, options) : load_folder(path, options);
}

}  // namespace sluice::models
