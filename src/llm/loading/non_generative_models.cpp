#include "llm/loading/non_generative_models.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/available_memory.h"
#include "base/log.h"
#include "llm/loading/backend_choice.h"
#include "llm/loading/model_files.h"
#include "models/folder.h"
#include "models/pooling.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

// No request reads what another's encoder left in the KV cache, so it needs room for only a few steps.
constexpr int kStepsInCache = 8;

// Of the memory that holds the model.
size_t spare_bytes(const MemoryProfile& profile, const CacheConfig& config) {
  if (profile.devices.empty())
    return profile.available_bytes - std::min(profile.available_bytes, profile.weight_bytes);
  const DeviceMemory& device = profile.devices.front();
  const size_t allowed = std::min(
      device.free_bytes, static_cast<size_t>(config.gpu_memory_utilization.value_or(1) * device.total_bytes));
  return allowed - std::min(allowed, device.taken_bytes);
}

struct EngineSizes {
  std::unique_ptr<Backend> backend;
  engine::Options options;
  MemoryProfile profile;
  size_t cache_bytes = 0;
};

// `encoder_rows` is the longest input that must be computed in one step, or 0 for a causal model.
EngineSizes size_engine(const EngineArgs& args, const models::Model& model, int max_model_len,
                        int encoder_rows, bool pools) {
  std::unique_ptr<Backend> backend = single_device_backend(args, precision_of(args), {&model.graph});
  engine::Options options = engine_options(args, *backend, max_model_len);
  const int step = options.max_num_batched_tokens;
  options.max_num_batched_tokens = pools ? std::max(step, encoder_rows) : step + encoder_rows;
  if (pools && encoder_rows > 0) options.enable_prefix_caching = false;

  const MemoryProfile profile = backend->profile(model.graph, engine::plan_limits({}, options, 0));
  size_t cache_bytes = spare_bytes(profile, args.cache) / 2;
  if (args.cache.kv_cache_memory_bytes) {
    cache_bytes = *args.cache.kv_cache_memory_bytes;
  } else if (encoder_rows > 0) {
    const size_t blocks =
        kStepsInCache * options.max_num_batched_tokens / kBlockTokens + options.max_num_seqs;
    cache_bytes = std::min(cache_bytes, blocks * profile.layout.groups.front().block_bytes);
  }
  return {std::move(backend), options, profile, cache_bytes};
}

LoadedModel start_engine(const EngineArgs& args, const models::Model& model, int max_model_len,
                         int encoder_rows, bool pools) {
  std::ranges::for_each(model.warnings, log::warning);
  const auto [backend, options, profile, cache_bytes] =
      size_engine(args, model, max_model_len, encoder_rows, pools);
  Limits limits = engine::plan_limits(profile.layout, options, cache_bytes);
  if (pools) limits.max_logit_rows = limits.max_batch_tokens;
  log::info(fmt::format("model: {}, {} of weights, {}, at most {} tokens for each input", model.type,
                        bytes_text(profile.weight_bytes), backend->summary(), max_model_len));

  if (!args.model.weight_cache_dir.empty())
    log::info("--weight-cache-dir: no effect. It is for models that generate text.");
  std::unique_ptr<ModelRunner> runner = backend->compile(model.graph, limits);
  const int vocab_size = runner->vocab_size();
  return {.engine = make_engine_client(std::make_unique<engine::Engine>(std::move(runner), options)),
          .max_model_len = max_model_len,
          .vocab_size = vocab_size,
          .kv_cache = {kBlockTokens,
                       static_cast<int>(engine::cache_tokens(profile.layout, limits) / kBlockTokens),
                       options.enable_prefix_caching}};
}

std::optional<models::Reduction> reduction_of(const PoolerConfig& config) {
  if (!config.pooling_type) return std::nullopt;
  switch (*config.pooling_type) {
    case PoolerConfig::PoolingType::kCls:
      return models::Reduction::kFirst;
    case PoolerConfig::PoolingType::kLast:
      return models::Reduction::kLast;
    case PoolerConfig::PoolingType::kMean:
      break;
  }
  return models::Reduction::kMean;
}

std::map<std::string, std::string> read_prompts(const std::filesystem::path& folder) {
  std::map<std::string, std::string> prompts;
  for (const auto& [file, key] : {std::pair{"config.json", "task_instructions"},
                                  std::pair{"config_sentence_transformers.json", "prompts"}}) {
    const std::optional<models::Config> config = models::read_config(folder / file);
    if (!config || !prompts.empty()) continue;
    const models::Config table = config->child(key);
    for (const std::string& name : table.keys()) {
      if (table.has_text(name)) prompts.emplace(name, table.text(name));
    }
  }
  return prompts;
}

PoolerOptions pooler_options(const EngineArgs& args, const models::PoolingModel& model) {
  PoolerOptions options{.rules = model.rules,
                        .hidden_width = model.body.graph.nodes().back().width,
                        .use_activation = args.pooler.use_activation,
                        .dimensions = args.pooler.dimensions,
                        .task = args.pooler.task};
  constexpr int kDefaultMaxEmbedLength = 1 << 17;
  if (args.pooler.enable_chunked_processing)
    options.max_embed_len = args.pooler.max_embed_len.value_or(kDefaultMaxEmbedLength);
  int width = options.hidden_width * static_cast<int>(model.rules.reductions.size());
  if (model.head) {
    options.head =
        std::make_shared<StatelessModel>(*cpu_backend(args.device, {.float32 = true}), *model.head, 1);
    width = options.head->width();
  }
  if (options.dimensions > width) {
    throw ConfigError(
        fmt::format("--pooler-config.dimensions must be at most {}, but is {}", width, *options.dimensions));
  }
  return options;
}

models::PoolingModel read_pooling_model(const EngineArgs& args, const std::filesystem::path& location,
                                        models::WeightSource source, const FindToken& find_token) {
  const ModelConfig& config = args.model;
  models::PoolingModel model =
      models::load_pooling(location, {.load = {.config_overrides = config.hf_overrides,
                                               .context = config.max_model_len.value_or(0),
                                               .source = source},
                                      .drops_classifier = config.convert == ModelConfig::Convert::kEmbed,
                                      .reduction = reduction_of(args.pooler),
                                      .find_token = find_token});
  const models::PoolingRules& rules = model.rules;
  if (config.convert == ModelConfig::Convert::kClassify && rules.labels.empty())
    throw ConfigError(
        "--convert is classify, but the model has no classifier; use one that was trained with it");
  if (config.max_model_len > model.body.max_context) {
    throw ConfigError(fmt::format("--max-model-len is {}, but the model was made for {}; lower it",
                                  *config.max_model_len, model.body.max_context));
  }
  return model;
}

}  // namespace

LoadedModel load_pooling_model(const EngineArgs& args, const std::filesystem::path& location,
                               const FindToken& find_token) {
  const models::PoolingModel model =
      read_pooling_model(args, location, weight_source(args.model), find_token);
  const models::PoolingRules& rules = model.rules;
  PoolerOptions options = pooler_options(args, model);
  if (std::filesystem::is_directory(location)) options.prompts = read_prompts(location);
  const int length = args.model.max_model_len.value_or(rules.usual_length);
  LoadedModel loaded = start_engine(args, model.body, length, rules.segments > 0 ? length : 0, true);
  loaded.vocab_size = rules.vocab_size;
  loaded.pooler = std::move(options);
  return loaded;
}

LoadedModel load_speech_model(const EngineArgs& args, const std::filesystem::path& location) {
  const models::SpeechModel model = models::load_speech(
      location, {.config_overrides = args.model.hf_overrides, .source = weight_source(args.model)});
  LoadedModel loaded = start_engine(args, model.body, model.body.max_context, model.rules.audio_rows, false);
  loaded.speech = model.rules;
  return loaded;
}

Measurement measure_non_generative_model(const EngineArgs& args, const std::filesystem::path& location,
                                         models::WeightSource source, models::RunnerType runner) {
  const auto measure = [&](const models::Model& model, int length, int encoder_rows,
                           std::vector<std::string> tasks) {
    const EngineSizes sizes =
        size_engine(args, model, length, encoder_rows, runner == models::RunnerType::kPooling);
    return Measurement{.model = model,
                       .max_context = length,
                       .profiles = {sizes.profile},
                       .options = sizes.options,
                       .cache_bytes = sizes.cache_bytes,
                       .tasks = std::move(tasks)};
  };
  if (runner == models::RunnerType::kPooling) {
    const models::PoolingModel model = read_pooling_model(args, location, source, {});
    const int length = args.model.max_model_len.value_or(model.rules.usual_length);
    return measure(model.body, length, model.rules.segments > 0 ? length : 0, pooling_tasks(model.rules));
  }
  const models::SpeechModel model =
      models::load_speech(location, {.config_overrides = args.model.hf_overrides, .source = source});
  return measure(model.body, model.body.max_context, model.rules.audio_rows, {"transcription"});
}

}  // namespace sluice::llm
