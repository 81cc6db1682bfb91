#include "cli/purposes.h"

#include <fmt/core.h>

#include "api/field.h"
#include "base/log.h"
#include "cli/memory.h"
#include "cli/options.h"
#include "cli/values.h"
#include "models/pooling.h"
#include "service/pooler.h"
#include "service/speech/transcriber.h"

namespace sluice::cli {
namespace {

// Nothing stays in the cache of a model that takes its inputs whole, so it needs room for few steps.
constexpr int kStepsInCache = 8;

// `whole_rows` is the longest span that must be computed in one step, or 0 for a model with none.
EngineSetup start_on_cpu(const Settings& settings, const models::Model& model, int length, int whole_rows,
                         bool pools) {
  const auto backend = make_cpu_backend(backend_options(settings), compute_threads(settings));
  const int step = std::min(settings.integer("--max-num-batched-tokens"), kLargestStep);
  engine::Options options{
      .max_model_len = length,
      .max_num_seqs = settings.integer("--max-num-seqs"),
      .max_num_batched_tokens = pools ? std::max(step, whole_rows) : step + whole_rows,
      .enable_prefix_caching = whole_rows == 0 && settings.on("--enable-prefix-caching"),
      .hints = SchedulerHints{.max_pause_seconds = 0.35, .memory_bound_rows = 32, .first_draft_length = 2}};
  const CacheLayout layout = backend->profile(model.graph, {}).layout;
  const size_t weight_bytes = backend->profile(model.graph, {}).weight_bytes;
  const size_t available = available_memory();
  size_t cache_bytes = (available - std::min(available, weight_bytes)) / 2;
  if (settings.given("--kv-cache-memory-bytes")) {
    cache_bytes = settings.size("--kv-cache-memory-bytes");
  } else if (whole_rows > 0) {
    const size_t pages = kStepsInCache * options.max_num_batched_tokens / kBlockTokens + options.max_num_seqs;
    cache_bytes = std::min(cache_bytes, pages * layout.groups.front().block_bytes);
  }
  Limits limits = engine::plan_limits(layout, options, cache_bytes);
  if (pools) limits.max_logit_rows = limits.max_batch_tokens;
  log::info(fmt::format("model: {}, {} of weights, {} threads, {} kernels, at most {} tokens for each input",
                        model.type, bytes_text(weight_bytes), compute_threads(settings)->size(),
                        backend->kernels(), length));

  EngineSetup setup;
  std::unique_ptr<ModelRunner> program = backend->compile(model.graph, limits);
  setup.vocab_size = program->vocab_size();
  setup.engine = std::make_unique<engine::Engine>(std::move(program), options);
  setup.max_model_len = length;
  setup.cache = {kBlockTokens, static_cast<int>(engine::cache_tokens(layout, limits) / kBlockTokens),
                 options.enable_prefix_caching, settings.text("--kv-cache-dtype")};
  return setup;
}

std::optional<models::Reduction> read_reduction(const api::Field& field) {
  const std::string name = lower_case(field.text());
  if (name == "cls") return models::Reduction::kFirst;
  if (name == "last") return models::Reduction::kLast;
  if (name == "mean") return models::Reduction::kMean;
  if (field) field.refuse("CLS, LAST or MEAN");
  return std::nullopt;
}

// "reward" is vLLM's older word for it.
bool converts_to_embedder(const Settings& settings) {
  return settings.text("--convert") == "embed" || settings.text("--convert") == "reward";
}

void refuse_other_keys(const api::Field& config) {
  if (!config) return;
  for (const auto& entry : config.value().as_object()) {
    const std::string_view key = entry.key();
    const bool is_known = key == "pooling_type" || key == "seq_pooling_type" || key == "use_activation" ||
                          key == "normalize" || key == "dimensions";
    if (!is_known && config[key] && config[key].value() != false)
      config[key].refuse("left out, as it is not supported");
  }
}

}  // namespace

models::RunnerType choose_purpose(const Settings& settings, const std::filesystem::path& location) {
  const std::string runner = settings.text("--runner") == "draft" ? "generate" : settings.text("--runner");
  const std::string conversion = settings.text("--convert");
  const bool converts = converts_to_embedder(settings) || conversion == "classify";
  if (runner == "generate" && converts)
    throw UsageError(fmt::format("--convert {} cannot be used with --runner generate", conversion));
  if (runner == "pooling" || converts) return models::RunnerType::kPooling;
  const models::RunnerType own = models::runner_type_of(location, {settings.text("--hf-overrides")});
  return runner == "generate" && own == models::RunnerType::kPooling ? models::RunnerType::kGenerate : own;
}

EngineSetup start_pooling(const Settings& settings, const std::filesystem::path& location,
                          ExtrasMaker& make_extras) {
  const json::value given = settings.value("--pooler-config");
  const api::Field config(given, "--pooler-config");
  const int asked_length = std::max(settings.integer("--max-model-len"), 0);
  const models::PoolingModel model = models::load_pooling(
      location, {.load = {settings.text("--hf-overrides"), asked_length},
                 .drops_classifier = converts_to_embedder(settings),
                 .reduction = read_reduction(config["seq_pooling_type"].or_else(config["pooling_type"]))});
  refuse_other_keys(config);
  const models::PoolingRules& rules = model.rules;
  if (settings.text("--convert") == "classify" && rules.labels.empty())
    throw UsageError(
        "--convert is classify, but the model has no classifier; use one that was trained with it");
  if (asked_length > model.body.max_context) {
    throw UsageError(fmt::format("--max-model-len is {}, but the model was made for {}; lower it",
                                 asked_length, model.body.max_context));
  }
  service::PoolerOptions options{
      .rules = rules,
      .hidden_width = model.body.graph.nodes().back().width,
      .use_activation = config["use_activation"].or_else(config["normalize"]).boolean()};
  int width = options.hidden_width * static_cast<int>(rules.reductions.size());
  if (model.head) {
    const auto backend = make_cpu_backend({.float32 = true}, std::make_shared<ThreadPool>(1));
    options.head = std::make_shared<service::GivenRowsProgram>(
        *model.head, 1,
        [&](const Graph& graph, const Limits& limits) { return backend->compile(graph, limits); });
    width = options.head->width();
  }
  options.dimensions = config["dimensions"].integer(1, width);

  const int length = asked_length > 0 ? asked_length : rules.usual_length;
  EngineSetup setup = start_on_cpu(settings, model.body, length, rules.segments > 0 ? length : 0, true);
  setup.vocab_size = rules.vocab_size;
  make_extras = [options, &engine = *setup.engine](service::Service& service) {
    return server::Extras{
        .pooler = std::make_shared<service::Pooler>(service::Submitter(service, engine), options)};
  };
  return setup;
}

EngineSetup start_transcribing(const Settings& settings, const std::filesystem::path& location,
                               ExtrasMaker& make_extras) {
  const models::SpeechModel model = models::load_speech(location, {settings.text("--hf-overrides")});
  EngineSetup setup =
      start_on_cpu(settings, model.body, model.body.max_context, model.rules.audio_rows, false);
  make_extras = [rules = model.rules, seconds = settings.integer("--max-audio-seconds"),
                 &engine = *setup.engine](service::Service& service) {
    return server::Extras{.transcriber = std::make_shared<service::Transcriber>(
                              service::Submitter(service, engine), rules, seconds)};
  };
  return setup;
}

}  // namespace sluice::cli
