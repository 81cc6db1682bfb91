#include "llm/loading/generative_model.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/available_memory.h"
#include "base/log.h"
#include "llm/kv_block_timer.h"
#include "llm/loading/backend_choice.h"
#include "llm/loading/devices.h"
#include "llm/loading/draft_head.h"
#include "llm/loading/fingerprint.h"
#include "llm/loading/memory_plan.h"
#include "llm/loading/model_files.h"
#include "llm/loading/speculation.h"
#include "llm/loading/weight_cache.h"
#include "llm/lora/loader.h"
#include "llm/validation/checks.h"
#include "models/model.h"

namespace sluice::llm {
namespace {

bool wants_images(const EngineArgs& args) {
  if (args.multimodal.language_model_only || args.multimodal.limit_images_per_prompt == 0) return false;
  if (args.model.render_only) return true;
  if (has_dummy_weights(args.model)) return false;
  // ggml takes no images, and a model should not lose its GPU for their sake.
  return mpi::world_size() > 1 || choose_devices(args).empty();
}

void check_model(const ModelConfig& config, const models::Model& model) {
  const std::string& asked = config.quantization;
  if (!asked.empty() && asked != "int8" && asked != "int4" && model.quantization.empty()) {
    throw ConfigError(fmt::format(
        "--quantization is {}, but the checkpoint is not quantized; int8 and int4 quantize at load",
        quote(asked)));
  }
  if (config.max_model_len > model.max_context && !config.allow_long_max_model_len) {
    throw ConfigError(fmt::format(
        "--max-model-len is {}, but the model was made for {}; lower it, or add --allow-long-max-model-len",
        *config.max_model_len, model.max_context));
  }
}

// Weights are first read when they are packed, and an error there does not say whose they are.
class FailedWithDraftHead : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

std::unique_ptr<ModelRunner> compile_target(const Backend& backend, const models::Model& model,
                                            const Limits& limits) {
  try {
    return backend.compile(model.graph, limits);
  } catch (const std::runtime_error& error) {
    if (model.draft_head) throw FailedWithDraftHead(error.what());
    throw;
  }
}

// With its vision encoder, where the settings allow that and it can be read.
models::Model load_target(const EngineArgs& args, const std::filesystem::path& location,
                          models::WeightSource source, const DraftFiles& draft) {
  models::LoadOptions options{.config_overrides = args.model.hf_overrides,
                              .context = args.model.max_model_len.value_or(0),
                              .adapters = args.lora.enable_lora,
                              .images = wants_images(args),
                              .image_settings = args.multimodal.mm_processor_kwargs,
                              .source = source,
                              .draft_head = draft.head};
  try {
    return models::load(location, options);
  } catch (const models::BadTower& error) {
    if (!args.multimodal.mm_processor_kwargs.empty()) throw;
    log::warning(fmt::format("the model takes no images, because {}", error.what()));
    options.images = false;
    return models::load(location, options);
  }
}

struct Models {
  models::Model target;
  std::optional<models::Model> draft;
  std::filesystem::path draft_location;  // of the draft model, or of a head that has files of its own

  std::vector<const Graph*> graphs() const {
    std::vector<const Graph*> all = {&target.graph};
    if (draft) all.push_back(&draft->graph);
    return all;
  }
};

Models load_models(const EngineArgs& args, const std::filesystem::path& location) {
  const DraftFiles draft = locate_draft_files(args, weight_source(args.model), true);
  Models loaded{load_target(args, location, weight_source(args.model), draft)};
  check_model(args.model, loaded.target);
  std::ranges::for_each(loaded.target.warnings, log::warning);
  if (!draft.warning.empty()) log::warning(draft.warning);
  if (loaded.target.draft_head) loaded.draft_location = draft.head->path;
  if (!draft.model.empty()) {
    loaded.draft_location = draft.model;
    loaded.draft = models::load(loaded.draft_location, {.context = args.model.max_model_len.value_or(0),
                                                        .source = weight_source(args.model)});
    for (const std::string& warning : loaded.draft->warnings) log::warning("the draft model: " + warning);
  }
  return loaded;
}

// An image with bidirectional attention must be computed in one step, beside the sequences that are decoding.
int min_step_tokens(const models::Model& model) {
  constexpr int kDecodingRows = 64;
  return model.vision && model.vision->bidirectional ? model.vision->max_tokens + kDecodingRows : 0;
}

std::filesystem::path local_media_folder(const std::filesystem::path& folder) {
  if (folder.empty()) return {};
  if (!std::filesystem::is_directory(folder))
    throw ConfigError(
        fmt::format("--allowed-local-media-path is {}, which is not a folder", quote(folder.string())));
  return std::filesystem::canonical(folder);
}

ImageOptions image_options(const MultiModalConfig& config) {
  return {{config.allowed_media_domains, local_media_folder(config.allowed_local_media_path)},
          static_cast<size_t>(config.limit_images_per_prompt.value_or(INT_MAX)),
          static_cast<size_t>(config.mm_processor_cache_gb * (1 << 30))};
}

// The encoder shares the language model's first GPU, if that has any, and its memory is added to the profile.
std::unique_ptr<ImageProcessor> make_image_processor(const EngineArgs& args, const models::Model& model,
                                                     MemoryProfile& profile) {
  if (!model.vision) return nullptr;
  const models::Vision& vision = *model.vision;
  // Quantization and an fp8 cache are for the language model alone.
  const Precision precision{.float32 = precision_of(args).float32};
  std::unique_ptr<Backend> backend =
      profile.devices.empty() ? cpu_backend(args.device, precision)
                              : single_device_backend(args, precision, {&vision.encoder, &vision.merger});
  if (!profile.devices.empty()) profile.devices.front().taken_bytes += image_encoder_bytes(*backend, vision);
  log::info(fmt::format("images: at most {} tokens each, {}", vision.max_tokens, backend->summary()));
  return std::make_unique<ImageProcessor>(model.vision, std::move(backend), image_options(args.multimodal));
}

bool uses_kv_connector(const EngineArgs& args) {
  const bool transfers = args.kv_transfer.kv_connector != KvTransferConfig::Connector::kNone;
  return (transfers || !args.cache.kv_cache_dir.empty()) && args.cache.enable_prefix_caching;
}

std::string files_stamp(const EngineArgs& args, const std::filesystem::path& location) {
  const bool has_weights = args.model.load_format != ModelConfig::LoadFormat::kDummy;
  return uses_kv_connector(args) && has_weights ? weights_fingerprint(location) : "";
}

// `stamp` is the files' paths, sizes and dates from before they were opened.
engine::DiskCacheOptions disk_cache_options(const EngineArgs& args, const std::filesystem::path& location,
                                            const std::string& stamp, const Models& models,
                                            const Backend& backend) {
  engine::DiskCacheOptions options{.fingerprint =
                                       content_fingerprint(args, location, models.target, backend)};
  if (models.draft)
    options.draft_fingerprint = content_fingerprint(args, models.draft_location, *models.draft, backend);
  if (files_stamp(args, location) != stamp)
    throw std::runtime_error("the model's files changed while it was loading; start again");
  return options;
}

}  // namespace

LoadedModel load_generative_model(const EngineArgs& args, const std::filesystem::path& location,
                                  const Hooks& hooks) try {
  const std::string stamp = files_stamp(args, location);
  const std::string weights_stamp = weight_cache_stamp(args, location);
  Models models = load_models(args, location);
  const models::Model& model = models.target;
  ChosenBackend chosen =
      choose_backend(args, models.graphs(), args.model.max_model_len.value_or(model.max_context),
                     min_step_tokens(model), model.vision.get());
  LoadedModel loaded{.stop_tokens = model.stop_tokens,
                     .images = make_image_processor(args, model, chosen.profiles.front())};
  use_weight_cache(*chosen.backend, args, {location, models.draft_location}, weights_stamp);
  engine::Options& options = chosen.options;
  options.speculation = speculation_options(args.speculative, options.hints);
  if (hooks.make_cache_observer) options.cache_observer = hooks.make_cache_observer();
  if (args.observability.kv_cache_metrics && hooks.stat_logger != nullptr) {
    options.cache_observer = make_kv_block_timer(
        *hooks.stat_logger, args.observability.kv_cache_metrics_sample, std::move(options.cache_observer));
  }
  options.kv_connector = hooks.kv_connector;
  const std::string why_no_head =
      add_draft_head(args, models.target, chosen, image_encoder_bytes(args, model));
  if (!why_no_head.empty()) log::warning(why_no_head);
  if (model.draft_head) log::info(fmt::format("drafts come from the {}", model.draft_head->name));
  const std::shared_ptr<const Backend> backend = std::move(chosen.backend);
  if (args.lora.enable_lora) loaded.loras = load_loras(args, model, backend);

  const MemoryPlan plan = plan_memory(chosen.profiles, args.cache, options, !args.model.max_model_len,
                                      image_encoder_bytes(args, model));
  std::ranges::for_each(plan.warnings, log::warning);
  if (plan.max_model_len < options.max_model_len) {
    log::warning(
        fmt::format("the context is {} tokens rather than the model's {}, which would not fit in the cache",
                    plan.max_model_len, options.max_model_len));
  }
  loaded.max_model_len = options.max_model_len = plan.max_model_len;
  const int64_t tokens = engine::cache_tokens(chosen.profiles.front().layout, plan.limits.front());
  loaded.kv_cache = {kBlockTokens, static_cast<int>(tokens / kBlockTokens), options.enable_prefix_caching};
  log::info(fmt::format("model: {}, {} of weights, {}", model.type, bytes_text(plan.weight_bytes),
                        backend->summary()));
  log::info(fmt::format(
      "KV cache size: {} tokens in at most {}. Maximum concurrency for {} tokens per request: {:.2f}x",
      tokens, bytes_text(plan.cache_bytes), plan.max_model_len,
      static_cast<double>(tokens) / plan.max_model_len));

  std::unique_ptr<ModelRunner> runner = compile_target(*backend, model, plan.limits.front());
  std::unique_ptr<ModelRunner> draft =
      models.draft ? backend->compile(models.draft->graph, plan.limits.back()) : nullptr;
  if (uses_kv_connector(args))
    options.disk_cache = disk_cache_options(args, location, stamp, models, *backend);
  loaded.vocab_size = runner->vocab_size();
  loaded.engine =
      make_engine_client(std::make_unique<engine::Engine>(std::move(runner), options, std::move(draft)));
  return loaded;
} catch (const FailedWithDraftHead& error) {
  log::warning(fmt::format("loading the model again without its draft head, after this: {}", error.what()));
  EngineArgs plain = args;
  plain.speculative.method = SpeculativeConfig::Method::kSuffix;
  return load_generative_model(plain, location, hooks);
}

LoadedModel load_for_rendering(const EngineArgs& args, const std::filesystem::path& location) {
  const bool is_folder = std::filesystem::is_directory(location);
  const models::Model model = load_target(
      args, location, is_folder ? models::WeightSource::kDummy : models::WeightSource::kFiles, {});
  check_model(args.model, model);
  return {.engine = make_idle_client(),
          .max_model_len = args.model.max_model_len.value_or(model.max_context),
          .vocab_size = model.graph.nodes().back().width,
          .stop_tokens = model.stop_tokens,
          .images = model.vision ? std::make_unique<ImageProcessor>(model.vision, nullptr,
                                                                    image_options(args.multimodal))
                                 : nullptr};
}

Measurement measure_generative_model(const EngineArgs& args, const std::filesystem::path& location,
                                     models::WeightSource source) {
  const DraftFiles draft = locate_draft_files(args, source, false);
  Models models{load_target(args, location, source, draft)};
  check_model(args.model, models.target);
  if (!draft.warning.empty()) models.target.warnings.push_back(draft.warning);
  if (!draft.model.empty()) {
    models.draft = models::load(
        draft.model, {.context = args.model.max_model_len.value_or(0),
                      .source = std::filesystem::is_directory(draft.model) ? models::WeightSource::kDummy
                                                                           : models::WeightSource::kFiles});
  }
  const models::Model& model = models.target;
  ChosenBackend chosen =
      choose_backend(args, models.graphs(), args.model.max_model_len.value_or(model.max_context),
                     min_step_tokens(model), model.vision.get());
  chosen.options.speculation = speculation_options(args.speculative, chosen.options.hints);
  size_t vision_weight_bytes = 0;
  size_t vision_bytes = 0;
  if (std::vector<DeviceMemory>& devices = chosen.profiles.front().devices;
      model.vision && !devices.empty()) {
    const models::Vision& vision = *model.vision;
    devices.front().taken_bytes +=
        image_encoder_bytes(*single_device_backend(args, {.float32 = precision_of(args).float32},
                                                   {&vision.encoder, &vision.merger}),
                            vision);
  } else if (model.vision) {
    vision_bytes = image_encoder_bytes(args, model);
    const std::unique_ptr<Backend> backend =
        cpu_backend(args.device, {.float32 = precision_of(args).float32});
    for (const Graph* graph : {&model.vision->encoder, &model.vision->merger})
      vision_weight_bytes += backend->profile(*graph, {}).weight_bytes;
  }
  if (std::string why_no_head = add_draft_head(args, models.target, chosen, vision_bytes);
      !why_no_head.empty())
    models.target.warnings.push_back(std::move(why_no_head));
  const int max_context = std::max(model.max_context, chosen.options.max_model_len);
  return {std::move(models.target), max_context,         std::move(chosen.profiles),
          chosen.options,           vision_weight_bytes, vision_bytes};
}

void run_generative_worker(const EngineArgs& args, const std::filesystem::path& location) {
  const Models models = load_models(args, location);
  mpi::run_worker(tensor_parallel_config(args, models.graphs()));
}

}  // namespace sluice::llm
