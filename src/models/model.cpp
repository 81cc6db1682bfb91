#include "models/model.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf.h"
#include "models/dummy_weights.h"
#include "models/families/encoder.h"
#include "models/families/family.h"
#include "models/families/vision_towers.h"
#include "models/folder.h"
#include "models/folder_weights.h"
#include "models/gguf_model.h"
#include "models/heads/load_head.h"
#include "models/lora_ops.h"

namespace sluice::models {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOtherModel = "use a model of a supported family";

// Finds the family that lists `config`'s value for `key` among its `names`, and sets the model's type.
Family find_family(Config& config, std::string_view key, std::vector<std::string_view> Family::* names) {
  const std::string name = config.word(key);
  std::set<std::string_view> known;
  for (const Family& family : all_families()) {
    const std::vector<std::string_view>& list = family.*names;
    if (const auto found = std::ranges::find(list, name); found != list.end()) {
      config.set_word("model_type", family.types[found - list.begin()]);
      return family;
    }
    known.insert(list.begin(), list.end());
  }
  std::string text;
  for (const std::string_view other : known) text += (text.empty() ? "" : ", ") + std::string(other);
  config.refuse(key, "one of " + text, kOtherModel);
}

// Classifiers and encoders share a model_type with the generative model, so `architectures` decides.
bool is_generative(const Config& config) {
  return config.words("architectures").empty() || has_architecture(config, "forcausallm") ||
         has_architecture(config, "forconditionalgeneration") || has_architecture(config, "lmheadmodel");
}

// Checkpoints number the layers for multi-token prediction after the model's own.
void skip_mtp_layers(const Config& config, const Weights& weights) {
  constexpr int kMaxMtpLayers = 64;
  for (const char* key : {"num_nextn_predict_layers", "nextn_predict_layers", "num_mtp_modules"}) {
    for (int i = 0; i < std::min(config.count(key), kMaxMtpLayers); ++i)
      weights.skip(layer_prefix(config.count("num_hidden_layers") + i) + "*");
  }
}

Model build(const Family& family, Config config, const Weights& weights, const LoadOptions& options,
            std::shared_ptr<const Vision> vision = nullptr, const FolderWeights* folder = nullptr) {
  if (family.standardize_config != nullptr) family.standardize_config(config);
  config.default_to(Config(family.defaults, "the family's defaults"));
  Builder builder(config, weights, options.context);
  builder.is_pooling = options.pools;
  builder.is_multimodal = vision != nullptr;
  builder.image_embeds_width = vision ? vision->merger.nodes().back().width : 0;
  with_config_errors(config, [&] { family.build(builder); });
  skip_mtp_layers(config, weights);
  if (options.pools) {
    for (const char* head : {"lm_head.*", "score.*", "classifier.*"}) weights.skip(head);
  }
  Model model{
      .graph = std::move(builder.graph),
      .type = config.word("model_type"),
      .max_context = builder.max_context > 0 ? builder.max_context : config.size("max_position_embeddings"),
      .stop_tokens = family.stop_tokens,
      .vision = std::move(vision),
      .warnings = unused_tensor_warnings(weights)};
  if (options.adapters) insert_lora_ops(model, builder.lora_targets, builder.layer_inputs);
  if (!options.draft_head) return model;
  try {
    model.draft_head =
        load_draft_head({model.graph, config, builder.layer_inputs, builder.is_multimodal, options.context},
                        family, {weights, folder, options.source}, *options.draft_head);
  } catch (const std::exception& error) {
    model.draft_head_error = error.what();
  }
  return model;
}

// Null for a text-only checkpoint.
std::shared_ptr<const Vision> load_vision_tower(const Family& family, const fs::path& folder,
                                                VisionCheckpoint files) {
  const std::optional<Config> combined = read_config(folder / "processor_config.json");
  std::optional<Config> processor = combined && combined->has("image_processor")
                                        ? combined->child("image_processor")
                                        : read_config(folder / "preprocessor_config.json");
  if ((!processor && !files.is_dummy) || !files.root.has("vision_config")) return nullptr;
  if (processor) files.processor.default_to(*processor);
  try {
    return family.load_vision_tower(files);
  } catch (const std::exception& error) {
    throw BadTower(error.what());
  }
}

Model load_folder(const fs::path& folder, const LoadOptions& options) {
  auto [root, config] = read_folder_config(folder, options);
  const Family family = find_family(config, "model_type", &Family::types);
  if (!options.pools && !is_generative(config))
    config.refuse("architectures", "a model that generates text", kOtherModel);
  const FolderWeights files(folder, root, options);
  std::shared_ptr<const Vision> vision;
  if (options.images && family.load_vision_tower != nullptr) {
    const Config kwargs(options.image_settings.empty() ? "{}" : options.image_settings,
                        "--mm-processor-kwargs");
    for (const std::string& key : kwargs.keys()) {
      if (key != "min_pixels" && key != "max_pixels" && key != "max_soft_tokens")
        kwargs.refuse(key, "left out", "use min_pixels, max_pixels or max_soft_tokens");
    }
    vision = load_vision_tower(
        family, folder,
        {root, config, kwargs, files.tensors, files.quantization, options.source == WeightSource::kDummy});
  }
  Model model = build(family, config, *files.text_model(family.renames), options, vision, &files);
  model.quantization = files.quantization.method;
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
  std::unique_ptr<Weights> weights = gguf_weights(file);
  if (options.source == WeightSource::kHeaders) weights = with_dummy_values(std::move(weights));
  if (family.translate_gguf_config != nullptr) family.translate_gguf_config(config, *weights);
  const Family exact_family = find_family(config, "model_type", &Family::types);
  apply_overrides(options, config);
  Model model = build(exact_family, config, *weights, options);
  model.quantization = "gguf";
  return model;
}

}  // namespace

RunnerType runner_type_of(const fs::path& path, const LoadOptions& options) {
  if (fs::is_regular_file(path)) return RunnerType::kGenerate;
  const Config config = read_folder_config(path, options).text;
  if (config.word("model_type") == "whisper") return RunnerType::kTranscription;
  const bool pools =
      find_encoder(config).has_value() || !is_generative(config) || fs::exists(path / "modules.json");
  return pools ? RunnerType::kPooling : RunnerType::kGenerate;
}

std::string quantization_of(const fs::path& path, const LoadOptions& options) {
  if (fs::is_regular_file(path)) return "gguf";
  return read_quantization(path, read_folder_config(path, options).root).method;
}

Model load(const fs::path& path, const LoadOptions& options) {
  return fs::is_regular_file(path) ? load_gguf(path, options) : load_folder(path, options);
}

}  // namespace sluice::models
