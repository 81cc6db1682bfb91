#include "models/sentence_transformers.h"

#include <algorithm>
#include <array>
#include <map>

#include "checkpoint/checkpoint.h"
#include "checkpoint/paths.h"
#include "models/builder.h"
#include "models/folder.h"
#include "models/safetensors_weights.h"

namespace sluice::models {
namespace {

namespace fs = std::filesystem;

struct Mode {
  std::string_view name;
  std::string_view flag;  // the boolean key that older releases use
  Reduction reduction;
};

constexpr std::array<Mode, 6> kModes = {
    {{"cls", "pooling_mode_cls_token", Reduction::kFirst},
     {"max", "pooling_mode_max_tokens", Reduction::kMax},
     {"mean", "pooling_mode_mean_tokens", Reduction::kMean},
     {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Reduction::kRootMean},
     {"weightedmean", "pooling_mode_weightedmean_tokens", Reduction::kWeightedMean},
     {"lasttoken", "pooling_mode_lasttoken", Reduction::kLast}}};

std::string last_part(const std::string& dotted) { return dotted.substr(dotted.rfind('.') + 1); }

Config module_config(const fs::path& folder) {
  std::optional<Config> config = read_config(folder / "config.json");
  if (config) return std::move(*config);
  throw std::runtime_error(
      (folder / "config.json").string() +
      " is missing, though modules.json names its folder; download the rest of the model");
}

std::vector<Reduction> read_reductions(const Config& config) {
  std::vector<Reduction> reductions;
  if (!config.has("pooling_mode")) {
    for (const Mode& mode : kModes) {
      if (config.flag(mode.flag)) reductions.push_back(mode.reduction);
    }
    return reductions.empty() ? std::vector{Reduction::kMean} : reductions;
  }
  const bool several = config.has_list("pooling_mode");
  for (const std::string& name :
       several ? config.words("pooling_mode") : std::vector{config.word("pooling_mode")}) {
    const auto mode = std::ranges::find(kModes, name, &Mode::name);
    if (mode == kModes.end())
      config.refuse("pooling_mode", "cls, max, mean, mean_sqrt_len_tokens, weightedmean or lasttoken");
    reductions.push_back(mode->reduction);
  }
  if (reductions.empty() || reductions.size() > kModes.size())
    config.refuse("pooling_mode", "from 1 to " + std::to_string(kModes.size()) + " modes");
  return reductions;
}

void add_dense(const fs::path& folder, PoolingModel& model) {
  const Config config = module_config(folder);
  if (config.flag("use_residual")) config.refuse("use_residual", "false", "use another model");
  const auto weights = safetensors_weights(checkpoint::open_weights(folder), {}, "");
  Builder b(config, *weights, 0);
  if (model.head) {
    b.graph = std::move(*model.head);
  } else {
    const auto parts = static_cast<int>(model.rules.reductions.size());
    b.graph.add(op::InputEmbeds{0, model.body.graph.nodes().back().width * parts});
  }
  Value x{static_cast<int>(b.graph.nodes().size()) - 1, b.graph.nodes().back().width};
  x = b.linear(x, "linear", config.size("out_features"));
  const std::string name = last_part(config.word("activation_function", "tanh"));
  const std::map<std::string, Activation> known = {{"tanh", Activation::kTanh},
                                                   {"relu", Activation::kRelu},
                                                   {"gelu", Activation::kGeluErf},
                                                   {"silu", Activation::kSilu},
                                                   {"sigmoid", Activation::kSigmoid}};
  if (known.contains(name)) {
    b.activate(known.at(name), x);
  } else if (name != "identity") {
    config.refuse("activation_function", "Identity, Tanh, ReLU, GELU, SiLU or Sigmoid", "use another model");
  }
  model.head = std::move(b.graph);
}

}  // namespace

void read_sentence_bert_config(const fs::path& folder, PoolingRules& rules) {
  const std::optional<Config> config = read_config(folder / "sentence_bert_config.json");
  if (!config) return;
  rules.lower_case = config->flag("do_lower_case");
  // Newer releases leave the length to the tokenizer, whose number for "no limit" is 1e30.
  double length = config->count("max_seq_length");
  if (length == 0) {
    const std::optional<Config> tokenizer = read_config(folder / "tokenizer_config.json");
    if (tokenizer && tokenizer->has("model_max_length")) length = tokenizer->number("model_max_length");
  }
  if (length >= 1 && length < rules.usual_length) rules.usual_length = static_cast<int>(length);
}

void read_sentence_modules(const fs::path& folder, PoolingModel& model) {
  const fs::path file = folder / "modules.json";
  const std::optional<std::string> text = checkpoint::read_text(file);
  if (!text) return;
  model.rules.finish = PoolingRules::Finish::kNone;
  for (const Config& module : Config("{\"modules\": " + *text + "\n}", file.string()).children("modules")) {
    const std::string type = last_part(module.word("type"));
    const std::string path = module.text("path");
    if (type == "transformer" || type == "dropout") continue;
    if (!checkpoint::is_contained_path(path)) module.refuse("path", "a folder inside the model's");
    if (model.rules.finish != PoolingRules::Finish::kNone)
      module.refuse("type", "no module after Normalize", "use another model");
    if (type == "pooling" && !model.head) {
      model.rules.reductions = read_reductions(module_config(folder / path));
    } else if (type == "dense") {
      add_dense(folder / path, model);
    } else if (type == "normalize") {
      model.rules.finish = PoolingRules::Finish::kUnitLength;
    } else {
      module.refuse("type", "Transformer, Pooling, Dense or Normalize, in that order", "use another model");
    }
  }
}

}  // namespace sluice::models
