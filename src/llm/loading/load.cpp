#include "llm/loading/load.h"

#include <fmt/core.h>

#include <future>

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "distributed/mpi/tensor_parallel.h"
#include "engine/kv_transfer/make_connector.h"
#include "llm/data_parallel/load_engines.h"
#include "llm/data_parallel/placement.h"
#include "llm/loading/generative_model.h"
#include "llm/loading/model_files.h"
#include "llm/loading/model_plan.h"
#include "llm/loading/non_generative_models.h"
#include "llm/loading/online_quantization.h"
#include "llm/loading/tokenizer.h"
#include "llm/replay/replay_client.h"
#include "llm/validation/engine_args.h"

namespace sluice::llm {
namespace {

using models::RunnerType;

EngineArgs with_implied_settings(EngineArgs args) {
  if (!args.lora.lora_modules.empty()) args.lora.enable_lora = true;
  if (args.model.served_model_name.empty()) args.model.served_model_name = {args.model.model};
  return args;
}

void check_lora_and_ranks(const EngineArgs& args, bool has_generative_weights) {
  if (args.lora.enable_lora && !has_generative_weights)
    throw ConfigError("--enable-lora needs the weights of a model that generates text; leave it out");
  if (mpi::world_size() > 1 && (args.lora.enable_lora || !has_generative_weights))
    throw ConfigError("adapters, pooling and speech run in one process; start the server without mpirun");
}

std::filesystem::path locate_tokenizer(const ModelConfig& config, const std::filesystem::path& model) {
  return config.tokenizer.empty() ? model
                                  : locate(config.tokenizer, config.tokenizer_revision, false, config);
}

LoadedModel load_replay(const EngineArgs& args, const std::string& script, const chat::Processor& processor) {
  log::info("replaying a script: no weights are loaded");
  return {.engine = make_replay_client(processor, script),
          .max_model_len = args.model.max_model_len.value_or(kReplayMaxModelLen),
          .vocab_size = processor.tokenizer().size()};
}

std::pair<LoadedTokenizer, LoadedModel> load_without_weights(const EngineArgs& args) {
  const std::filesystem::path& file = args.observability.replay;
  const std::optional<std::string> script = file.empty() ? "" : checkpoint::read_text(file);
  if (!script) throw ConfigError(fmt::format("--replay names {}, which does not exist", file.string()));
  if (args.lora.enable_lora) check_lora_and_ranks(args, false);
  const chat::Options options = chat_options(args.chat);
  const std::filesystem::path location = locate(args.model.model, args.model.revision, false, args.model);
  LoadedTokenizer tokenizer =
      load_tokenizer(args.model, options, location, locate_tokenizer(args.model, location));
  log::info(tokenizer.processor->describe());
  LoadedModel model =
      file.empty() ? load_for_rendering(args, location) : load_replay(args, *script, *tokenizer.processor);
  return {std::move(tokenizer), std::move(model)};
}

std::shared_ptr<engine::KvConnector> make_kv_connector(const EngineArgs& args, RunnerType type) {
  const bool has_prefixes = type == RunnerType::kGenerate && args.cache.enable_prefix_caching;
  if (!has_prefixes && args.kv_transfer.kv_connector != KvTransferConfig::Connector::kNone)
    throw ConfigError("--kv-transfer-config needs a model that generates text, and --enable-prefix-caching");
  if (!has_prefixes) return nullptr;
  return engine::make_kv_connector(args.kv_transfer,
                                   {.directory = args.cache.kv_cache_dir,
                                    .max_bytes = static_cast<uint64_t>(args.cache.kv_cache_dir_max_bytes),
                                    .warn = log::warning});
}

// `processor` is asked for only once it is needed, since it may still be loading.
LoadEngine engine_loader(RunnerType type, const std::filesystem::path& location,
                         std::function<const chat::Processor&()> processor) {
  return [type, location, processor = std::move(processor)](const EngineArgs& args, const Hooks& hooks) {
    const auto find_token = [&](const std::string& text) { return processor().tokenizer().find(text); };
    return type == RunnerType::kPooling         ? load_pooling_model(args, location, find_token)
           : type == RunnerType::kTranscription ? load_speech_model(args, location)
                                                : load_generative_model(args, location, hooks);
  };
}

std::pair<LoadedTokenizer, LoadedModel> load_weights(const EngineArgs& given, Hooks hooks) {
  const chat::Options options = chat_options(given.chat);
  const std::filesystem::path location = hooks.locate ? hooks.locate(given) : locate_checked(given);
  const EngineArgs args = with_nearest_quantization(with_engines_that_fit(given), location);
  if (has_dummy_weights(args.model))
    log::warning("--load-format is dummy: the weights are random, and so is the output");
  const std::filesystem::path tokenizer_location = locate_tokenizer(args.model, location);
  // A large vocabulary takes about as long to load as a small model's weights.
  std::future<LoadedTokenizer> loading = std::async(
      std::launch::async, [&] { return load_tokenizer(args.model, options, location, tokenizer_location); });

  std::optional<LoadedTokenizer> tokenizer;
  const auto loaded_tokenizer = [&]() -> LoadedTokenizer& {
    return tokenizer ? *tokenizer : tokenizer.emplace(loading.get());
  };

  const RunnerType type = choose_runner_type(args.model, location);
  check_lora_and_ranks(args, type == RunnerType::kGenerate);
  hooks.kv_connector = make_kv_connector(args, type);
  LoadedModel model;
  if (is_data_parallel(args.parallel)) {
    // Engines may be added for as long as the LLM lives, and so has its processor.
    const auto processor = std::cref(*loaded_tokenizer().processor);
    model =
        load_engines(args, location, hooks, engine_loader(type, location, [processor] { return processor; }));
  } else {
    model =
        engine_loader(type, location, [&] { return std::cref(*loaded_tokenizer().processor); })(args, hooks);
  }
  if (type == RunnerType::kGenerate) log::info(loaded_tokenizer().processor->describe());
  return {std::move(loaded_tokenizer()), std::move(model)};
}

}  // namespace

RunnerType choose_runner_type(const ModelConfig& config, const std::filesystem::path& location) {
  const bool generates = config.runner == ModelConfig::Runner::kGenerate;
  const bool converts = config.convert != ModelConfig::Convert::kAuto;
  if (generates && converts) {
    throw ConfigError(fmt::format("--convert {} cannot be used with --runner generate",
                                  config.convert == ModelConfig::Convert::kEmbed ? "embed" : "classify"));
  }
  if (config.runner == ModelConfig::Runner::kPooling || converts) return RunnerType::kPooling;
  const RunnerType own = models::runner_type_of(location, {config.hf_overrides});
  return generates && own == RunnerType::kPooling ? RunnerType::kGenerate : own;
}

LLM load(const EngineArgs& given, const Hooks& hooks) {
  validate(given);
  EngineArgs args = with_implied_settings(given);
  const bool has_weights = args.observability.replay.empty() && !args.model.render_only;
  auto [tokenizer, model] = has_weights ? load_weights(args, hooks) : load_without_weights(args);
  return LLM(
      std::make_unique<AsyncLLM>(std::move(args), std::move(tokenizer), std::move(model), hooks.stat_logger));
}

void run_worker_rank(const EngineArgs& args) {
  validate(args);
  const std::filesystem::path location = locate_checked(args);
  run_generative_worker(with_nearest_quantization(args, location), location);
}

}  // namespace sluice::llm
