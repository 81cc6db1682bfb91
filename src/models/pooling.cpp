#include "models/pooling.h"

#include "models/families/encoder.h"
#include "models/folder.h"
#include "models/folder_weights.h"
#include "models/sentence_transformers.h"
#include "models/token_classifier.h"

namespace sluice::models {
namespace {

namespace fs = std::filesystem;
using Finish = PoolingRules::Finish;
using Output = PoolingRules::Output;

int label_count(const Config& config) {
  const auto named = static_cast<int>(config.child("id2label").keys().size());
  return named > 0 ? named : config.size("num_labels", 2);
}

std::vector<std::string> read_labels(const Config& config) {
  const Config names = config.child("id2label");
  std::vector<std::string> labels(label_count(config));
  for (size_t id = 0; id < labels.size(); ++id) {
    const std::string key = std::to_string(id);
    labels[id] = names.has(key) ? names.text(key) : "LABEL_" + key;
  }
  return labels;
}

// A cross-encoder's activation is in one of three places, depending on the version of sentence-transformers.
Finish classifier_activation(const fs::path& folder, const Config& config, size_t labels) {
  const std::optional<Config> own = read_config(folder / "config_sentence_transformers.json");
  std::string name = own ? own->word("activation_fn") : "";
  if (name.empty()) name = config.child("sentence_transformers").word("activation_fn");
  if (name.empty()) name = config.word("sbert_ce_default_activation_function");
  const std::string problem = config.word("problem_type");
  if (name.ends_with("identity") || (name.empty() && problem == "regression")) return Finish::kNone;
  const bool is_multi_label =
      name.ends_with("sigmoid") || labels == 1 || problem == "multi_label_classification";
  return is_multi_label ? Finish::kSigmoid : Finish::kSoftmax;
}

void add_classifier(const fs::path& folder, const Config& config, const Weights& weights,
                    PoolingModel& model) {
  PoolingRules& rules = model.rules;
  const bool per_token = has_architecture(config, "fortokenclassification");
  rules.output = per_token ? Output::kTokenClasses : Output::kClasses;
  const int labels = label_count(config);
  const std::optional<Encoder> encoder = find_encoder(config);
  const Config settings = encoder ? encoder->with_defaults(config) : config;
  Builder b(settings, weights, 0);
  const Value x = b.graph.add(op::InputEmbeds{0, model.body.graph.nodes().back().width});
  if (encoder) {
    encoder->build_classifier(b, x, labels, per_token);
  } else {
    b.linear(x, weights.has("score") ? "score" : "classifier", labels);
  }
  model.head = std::move(b.graph);
  // Allocated only now that the weights' shape has validated the number of labels.
  rules.labels = read_labels(config);
  rules.finish = classifier_activation(folder, config, rules.labels.size());
}

PoolingModel load_decoder(const fs::path& path, LoadOptions options) {
  options.pools = true;
  PoolingModel model{load(path, options)};
  model.rules.reductions = {Reduction::kLast};
  return model;
}

PoolingModel load_encoder(const Encoder& encoder, const Config& stored, const FolderWeights& files) {
  const Config config = encoder.with_defaults(stored);
  const auto weights = files.part(encoder_prefix(files.tensors));
  for (const char* head : {"pooler.*", "cls.*", "lm_head.*", "classifier.*"}) weights->skip(head);
  Builder builder(config, *weights, 0);
  PoolingRules rules{.reductions = {Reduction::kFirst}};
  with_config_errors(config, [&] { encoder.build(builder, rules); });
  return {.body = {.graph = std::move(builder.graph),
                   .type = config.word("model_type"),
                   .max_context = builder.max_context,
                   .quantization = files.quantization.method,
                   .warnings = unused_tensor_warnings(*weights)},
          .rules = rules};
}

void set_default_pooling(PoolingModel& model) {
  model.rules.finish = Finish::kUnitLength;
  model.rules.usual_length = model.body.max_context;
  for (const Node& node : model.body.graph.nodes()) {
    const auto* embed = std::get_if<op::Embed>(&node.op);
    if (embed == nullptr || embed->by_position) continue;
    model.rules.vocab_size = embed->table->rows();
    break;
  }
}

PoolingModel load_folder(const fs::path& folder, const PoolingOptions& options) {
  const auto [root, config] = read_folder_config(folder, options.load);
  const std::optional<Encoder> encoder = find_encoder(config);
  if (!config.flag("is_causal", true) && !encoder)
    config.refuse("is_causal", "true", "use an encoder, or a decoder with causal attention");
  const FolderWeights files(folder, root, options.load);
  PoolingModel model = encoder ? load_encoder(*encoder, config, files) : load_decoder(folder, options.load);
  set_default_pooling(model);
  read_sentence_bert_config(folder, model.rules);
  const bool classifies = has_architecture(config, "forsequenceclassification") ||
                          has_architecture(config, "fortokenclassification");
  // A checkpoint that was converted keeps the key, and has the result as its score layer.
  if (config.has("classifier_from_token") && !files.tensors.contains("score.weight") &&
      !options.drops_classifier) {
    add_token_classifier(config, *files.text_model(), options, model);
    model.rules.finish = classifier_activation(folder, config, model.rules.labels.size());
  } else if (!classifies) {
    read_sentence_modules(folder, model);
  } else if (!options.drops_classifier) {
    add_classifier(folder, config, *files.part(""), model);
  }
  return model;
}

}  // namespace

PoolingModel load_pooling(const fs::path& path, const PoolingOptions& options) {
  const bool is_gguf = fs::is_regular_file(path);
  PoolingModel model = is_gguf ? load_decoder(path, options.load) : load_folder(path, options);
  if (is_gguf) set_default_pooling(model);
  if (is_gguf && options.load.config_overrides.find("classifier_from_token") != std::string::npos)
    throw std::runtime_error(
        "classifier_from_token needs a safetensors checkpoint, not a GGUF file; give one");
  if (!options.reduction) return model;
  if (model.head && model.rules.reductions.size() > 1)
    throw std::runtime_error("the model's head takes several poolings at once; leave pooling_type out");
  model.rules.reductions = {*options.reduction};
  return model;
}

}  // namespace sluice::models
