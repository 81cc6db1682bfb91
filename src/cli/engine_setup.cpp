#include "cli/engine_setup.h"

#include <fmt/core.h>

#include <algorithm>

#include "api/field.h"
#include "base/log.h"
#include "cli/memory.h"
#include "cli/model_files.h"
#include "cli/options.h"
#include "cli/ranks.h"
#include "cli/target.h"
#include "models/model.h"
#include "server/cache_events.h"

namespace sluice::cli {
namespace {

struct Speculation {
  engine::SpeculationOptions options;
  std::string draft_model;
  std::string draft_revision;
};

Speculation read_speculation(const Settings& settings) {
  const json::value value = settings.value("--speculative-config");
  const api::Field config(value, "--speculative-config");
  if (!config) return {};
  std::string_view model = config["model"].text();
  if (model == "ngram" || model == "[ngram]") model = {};
  const std::string_view method = config["method"] ? config["method"].text()
                                  : model.empty()  ? "ngram"
                                                   : "draft_model";
  if (method != "draft_model" && !method.starts_with("ngram")) {
    log::info(fmt::format(
        "--speculative-config: no effect. The method {} is not supported; ngram and draft_model are.",
        method));
    return {};
  }
  Speculation speculation;
  engine::SpeculationOptions& options = speculation.options;
  options.num_speculative_tokens = config["num_speculative_tokens"].integer(1, 64).value_or(5);
  const std::optional<int> shortest = config["prompt_lookup_min"].integer(1, 64);
  options.prompt_lookup_max = config["prompt_lookup_max"]
                                  .integer(shortest.value_or(1), 64)
                                  .value_or(std::max(options.prompt_lookup_max, shortest.value_or(1)));
  options.prompt_lookup_min =
      shortest.value_or(std::min(options.prompt_lookup_min, options.prompt_lookup_max));
  if (method == "draft_model") {
    speculation.draft_model = config["model"].required().text();
    speculation.draft_revision = config["revision"] ? config["revision"].text() : "main";
  }
  return speculation;
}

void check_model(const Settings& settings, const models::Model& model) {
  const std::string asked = settings.text("--quantization");
  if (!asked.empty() && asked != "None" && asked != "int8" && asked != "int4" && model.quantization.empty()) {
    throw UsageError(fmt::format(
        "--quantization is {}, but the checkpoint is not quantized; int8 and int4 quantize at load",
        api::excerpt(asked)));
  }
  const int length = settings.integer("--max-model-len");
  if (length > model.max_context && !settings.on("--allow-long-max-model-len")) {
    throw UsageError(fmt::format(
        "--max-model-len is {}, but the model was made for {}; lower it, or add --allow-long-max-model-len",
        length, model.max_context));
  }
}

engine::Options engine_options(const Settings& settings) {
  engine::Options options;
  options.max_num_seqs = settings.integer("--max-num-seqs");
  options.max_num_batched_tokens = std::min(settings.integer("--max-num-batched-tokens"), kLargestStep);
  options.enable_prefix_caching = settings.on("--enable-prefix-caching");
  const json::value events = settings.value("--kv-events-config");
  options.hints = SchedulerHints{.max_pause_seconds = 0.35, .memory_bound_rows = 32, .first_draft_length = 2};
  options.cache_observer = server::make_cache_event_publisher(api::Field(events, "--kv-events-config"));
  return options;
}

engine::DiskCacheOptions disk_cache_options(const Settings& settings, const std::filesystem::path& location,
                                            const Target& target) {
  if (!settings.given("--kv-cache-dir")) return {};
  const Precision backend = backend_options(settings);
  // The length is part of it because some rope scalings depend on the length.
  return {settings.text("--kv-cache-dir"), static_cast<uint64_t>(settings.size("--kv-cache-dir-max-bytes")),
          fmt::format("{} {} {} {} {} {} {} {}", SLUICE_VERSION, weights_fingerprint(location),
                      target.kernels(), backend.float32, backend.quantization_bits, backend.fp8_cache,
                      settings.text("--hf-overrides"), settings.integer("--max-model-len")),
          [](const std::string& message) { log::warning(message); }};
}

// Those of a model that caches nothing, so all but the pools' sizes.
Limits step_limits(const engine::Options& options) { return engine::plan_limits({}, options, 0); }

MemoryRequest memory_request(const Settings& settings, const Target& target) {
  MemoryRequest request = target.memory();
  request.may_shorten = settings.integer("--max-model-len") < 0;
  if (settings.given("--num-gpu-blocks-override")) request.pages = settings.size("--num-gpu-blocks-override");
  if (settings.given("--kv-cache-memory-bytes"))
    request.cache_bytes = settings.size("--kv-cache-memory-bytes");
  if (settings.given("--gpu-memory-utilization"))
    request.utilization = settings.number("--gpu-memory-utilization");
  return request;
}

// The served model, and then its draft model if it has one.
std::vector<models::Model> load_models(const Settings& settings, const models::Model& served,
                                       const Speculation& speculation) {
  const int asked_length = std::max(settings.integer("--max-model-len"), 0);
  std::vector<models::Model> loaded;
  loaded.push_back(served);
  check_model(settings, loaded.front());
  if (!speculation.draft_model.empty()) {
    loaded.push_back(models::load(locate(speculation.draft_model, speculation.draft_revision, true, settings),
                                  {"", asked_length}));
  }
  return loaded;
}

std::vector<const Graph*> graphs_of(const std::vector<models::Model>& loaded) {
  std::vector<const Graph*> graphs = {&loaded.front().graph};
  if (loaded.size() > 1) graphs.push_back(&loaded.back().graph);
  return graphs;
}

}  // namespace

void serve_as_follower(const Settings& settings) {
  const std::filesystem::path location =
      locate(settings.text("--model"), settings.text("--revision"), true, settings);
  const models::Model served = models::load(
      location, {settings.text("--hf-overrides"), std::max(settings.integer("--max-model-len"), 0)});
  follow_rank_zero(settings, graphs_of(load_models(settings, served, read_speculation(settings))));
}

EngineSetup start_engine(const Settings& settings, const std::filesystem::path& location,
                         const models::Model& served) {
  const int asked_length = settings.integer("--max-model-len");
  const Speculation speculation = read_speculation(settings);
  const std::vector<models::Model> loaded = load_models(settings, served, speculation);
  const models::Model& model = loaded.front();

  engine::Options options = engine_options(settings);
  options.speculation = speculation.options;
  options.max_model_len = asked_length > 0 ? asked_length : model.max_context;
  const std::unique_ptr<Target> target = choose_target(settings, graphs_of(loaded), step_limits(options));
  options.disk_cache = disk_cache_options(settings, location, *target);
  const MemoryRequest request = memory_request(settings, *target);
  const MemoryPlan plan = plan_memory(request, options);
  if (plan.max_model_len < options.max_model_len) {
    log::warning(
        fmt::format("the context is {} tokens rather than the model's {}, which would not fit in the cache",
                    plan.max_model_len, options.max_model_len));
  }
  options.max_model_len = plan.max_model_len;

  const int64_t tokens = engine::cache_tokens(request.layouts.front(), plan.limits.front());
  log::info(fmt::format("model: {}, {} of weights, {}", model.type, bytes_text(request.weight_bytes),
                        target->summary()));
  log::info(fmt::format(
      "KV cache size: {} tokens in at most {}. Maximum concurrency for {} tokens per request: {:.2f}x",
      tokens, bytes_text(plan.cache_bytes), plan.max_model_len,
      static_cast<double>(tokens) / plan.max_model_len));

  std::unique_ptr<ModelRunner> program = target->compile(0, plan.limits.front());
  std::unique_ptr<ModelRunner> draft = loaded.size() > 1 ? target->compile(1, plan.limits.back()) : nullptr;
  const int vocab_size = program->vocab_size();
  return {std::make_unique<engine::Engine>(std::move(program), options, std::move(draft)),
          plan.max_model_len,
          vocab_size,
          model.stop_tokens,
          {kBlockTokens, static_cast<int>(tokens / kBlockTokens), options.enable_prefix_caching,
           settings.text("--kv-cache-dtype")}};
}

}  // namespace sluice::cli
