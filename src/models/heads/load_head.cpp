#include "models/heads/load_head.h"

#include <stdexcept>

#include "models/folder.h"
#include "models/gguf_model.h"
#include "models/heads/eagle3.h"
#include "models/heads/gemma4_assistant.h"
#include "models/heads/mtp.h"

namespace sluice::models {
namespace {

namespace fs = std::filesystem;

bool is_gemma4_assistant(const Config& root) {
  const std::string type = root.word("model_type");
  return type == "gemma4_assistant" || type == "gemma4_unified_assistant";
}

bool is_gemma4_assistant(const checkpoint::GgufFile& file) {
  return file.at("general.architecture").text() == "gemma4-assistant";
}

// The tensors decide, since many fine-tunes drop the head and keep the config's key. Of several MTP layers,
// the first makes every draft token.
std::optional<DraftHead> load_mtp(const Target& target, const Family& family, const HeadCheckpoint& files) {
  if (family.build_mtp == nullptr) return std::nullopt;
  const auto build = [&](const Weights& weights, const MtpModules& modules) {
    HeadBuilder builder(target, target.config, weights);
    with_config_errors(target.config, [&] { family.build_mtp(builder, modules); });
    return builder.finish("MTP head");
  };
  const MtpModules in_layer = MtpModules::in_layer(target.config.size("num_hidden_layers"));
  if (files.source == WeightSource::kDummy || files.text_model.has(in_layer.hidden_norm))
    return build(files.text_model, in_layer);
  if (files.folder == nullptr) return std::nullopt;
  const MtpModules qwen = MtpModules::qwen();
  const std::string ending = qwen.hidden_norm + ".weight";
  for (const auto& [name, tensor] : files.folder->tensors) {
    if (name.ends_with("mtp." + ending))
      return build(*files.folder->part(name.substr(0, name.size() - ending.size())), qwen);
  }
  return std::nullopt;
}

std::optional<DraftHead> load_from_gguf(const Target& target, const Family& family, const fs::path& path) {
  const checkpoint::GgufFile file(path);
  const std::unique_ptr<Weights> weights = gguf_weights(file);
  if (is_gemma4_assistant(file)) return load_gemma4_assistant(target, gguf_config(file), *weights);
  return load_mtp(target, family, {*weights});
}

std::optional<DraftHead> load_from_folder(const Target& target, const Family& family,
                                          const DraftHeadOptions& options) {
  const auto [root, text] = read_folder_config(options.path, {});
  const FolderWeights files(options.path, root, {.source = options.source});
  if (is_eagle3(root)) {
    const bool is_nested = files.tensors.contains("model.norm.weight");
    return load_eagle3(target, root, *(is_nested ? files.text_model() : files.part("")),
                       options.source == WeightSource::kFiles);
  }
  if (!is_gemma4_assistant(root))
    return load_mtp(target, family, {*files.text_model(family.renames), &files, options.source});
  const Renames inside_the_model = {{"^pre_projection.", "model.pre_projection."},
                                    {"^post_projection.", "model.post_projection."}};
  return load_gemma4_assistant(target, text, *files.text_model(inside_the_model));
}

}  // namespace

bool is_draft_head(const fs::path& path) {
  if (fs::is_regular_file(path)) {
    const checkpoint::GgufFile file(path);
    const std::string architecture(file.at("general.architecture").text());
    const auto first_layer = file.tensors().lower_bound("blk.0.");
    const bool has_first_layer =
        first_layer != file.tensors().end() && first_layer->first.starts_with("blk.0.");
    return is_gemma4_assistant(file) ||
           (file.find(architecture + ".nextn_predict_layers") != nullptr && !has_first_layer);
  }
  const std::optional<Config> root = read_config(path / "config.json");
  return root && (is_gemma4_assistant(*root) || is_eagle3(*root));
}

std::optional<DraftHead> load_draft_head(const Target& target, const Family& family,
                                         const HeadCheckpoint& own, const DraftHeadOptions& options) {
  if (options.path.empty()) return load_mtp(target, family, own);
  std::optional<DraftHead> head = fs::is_regular_file(options.path)
                                      ? load_from_gguf(target, family, options.path)
                                      : load_from_folder(target, family, options);
  if (!head) {
    throw std::runtime_error(options.path.string() +
                             " holds no EAGLE3 head, no Gemma 4 assistant and no MTP head for a " +
                             target.config.word("model_type") + " model");
  }
  return head;
}

}  // namespace sluice::models
