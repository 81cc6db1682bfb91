#include "cli/load.h"

#include <fmt/core.h>

#include <future>

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "cli/adapters.h"
#include "cli/engine_setup.h"
#include "cli/images.h"
#include "cli/model_files.h"
#include "cli/options.h"
#include "cli/purposes.h"
#include "cli/ranks.h"
#include "cli/trace_options.h"
#include "service/tools/servers.h"

namespace sluice::cli {
namespace {

// A script has no context of its own. This one holds what agents send.
constexpr int kReplayContext = 131072;

std::string read_script(const std::string& file) {
  std::optional<std::string> text = checkpoint::read_text(file);
  if (!text) throw UsageError(fmt::format("--replay names {}, which does not exist", file));
  return std::move(*text);
}

std::shared_ptr<const service::ToolServers> tool_servers(const Settings& settings) {
  const std::string list = settings.text("--tool-server");
  if (list.empty() || list == "demo") return nullptr;
  const std::vector<std::string_view> addresses = words(list, ',');
  return std::make_shared<service::ToolServers>(service::ToolOptions{{addresses.begin(), addresses.end()},
                                                                     settings.integer("--max-tool-calls"),
                                                                     settings.integer("--tool-timeout")});
}

// Gives `parts` what the service needs beside the engine.
EngineSetup start_generating(const Settings& settings, const std::filesystem::path& location,
                             service::Options& parts) {
  const models::Model model = load_with_images(settings, location,
                                               {.config_overrides = settings.text("--hf-overrides"),
                                                .context = std::max(settings.integer("--max-model-len"), 0),
                                                .adapters = settings.on("--enable-lora")});
  parts.adapters = load_adapters(settings, model);
  parts.images = make_images(settings, model);
  return start_engine(with_room_for_images(settings, model), location, model);
}

}  // namespace

void log_settings(const Resolved& resolved) {
  log::set_level(resolved.settings.text("--log-level"));
  log::info(fmt::format("sluice {}, non-default settings: {}", SLUICE_VERSION,
                        api::to_json(resolved.settings.to_json(true))));
  for (const std::string& note : resolved.notes) log::info(note);
}

server::Serving& load(const Settings& settings, server::App& app) {
  const bool replays = settings.given("--replay");
  const bool own_tokenizer = settings.given("--tokenizer");
  const std::string script = replays ? read_script(settings.text("--replay")) : "";
  const chat::Options text_options = chat_options(settings);
  const service::TraceOptions traces = trace_options(settings);
  const std::shared_ptr<const service::ToolServers> tools = tool_servers(settings);
  const std::filesystem::path location =
      locate(settings.text("--model"), settings.text("--revision"), !replays, settings);
  const std::filesystem::path text_location =
      own_tokenizer
          ? locate(settings.text("--tokenizer"), settings.text("--tokenizer-revision"), false, settings)
          : location;
  service::Options options;

  // A large vocabulary takes about as long to load as a small model's weights.
  std::future<std::unique_ptr<chat::Processor>> loading = std::async(std::launch::async, [&] {
    TextFiles files = read_text_files(location, text_location);
    options = service_options(settings, files.generation_config);
    options.special_tokens = files.assets.special_tokens;
    return std::make_unique<chat::Processor>(std::move(files.assets), text_options);
  });
  const models::RunnerType purpose =
      replays ? models::RunnerType::kGenerate : choose_purpose(settings, location);
  if (settings.on("--enable-lora") && (replays || purpose != models::RunnerType::kGenerate))
    throw UsageError("--enable-lora needs the weights of a model that generates text; leave it out");
  if (rank_count() > 1 && (settings.on("--enable-lora") || purpose != models::RunnerType::kGenerate))
    throw UsageError("adapters, pooling and speech run in one process; start the server without mpirun");
  ExtrasMaker make_extras;
  service::Options parts;  // `options` is the other thread's until it has ended
  EngineSetup setup;
  if (purpose == models::RunnerType::kPooling) {
    setup = start_pooling(settings, location, make_extras);
  } else if (purpose == models::RunnerType::kTranscription) {
    setup = start_transcribing(settings, location, make_extras);
  } else if (!replays) {
    setup = start_generating(settings, location, parts);
  }
  std::unique_ptr<chat::Processor> processor = loading.get();
  if (purpose == models::RunnerType::kGenerate) log::info(processor->describe());

  if (replays) {
    const int asked = settings.integer("--max-model-len");
    setup.max_model_len = asked > 0 ? asked : kReplayContext;
    setup.vocab_size = processor->tokenizer().size();
    log::info("replaying a script: no weights are loaded");
  }
  options.max_model_len = setup.max_model_len;
  options.vocab_size = setup.vocab_size;
  options.traces = traces;
  options.tools = tools;
  options.adapters = std::move(parts.adapters);
  options.images = std::move(parts.images);
  options.stop_tokens.assign(processor->stop_tokens().begin(), processor->stop_tokens().end());
  for (const std::string& spelling : setup.stop_tokens) {
    if (const std::optional<Token> token = processor->tokenizer().find(spelling))
      options.stop_tokens.push_back(*token);
  }
  // A tokenizer from elsewhere may know tokens that this model cannot produce.
  std::erase_if(options.stop_tokens, [&](Token token) { return token >= options.vocab_size; });

  auto runner = replays ? service::make_replay_runner(*processor, script)
                        : service::make_engine_runner(std::move(setup.engine));
  auto metrics = std::make_unique<server::Metrics>(model_names(settings).front(), setup.cache);
  auto service = std::make_unique<service::Service>(std::move(processor), std::move(runner),
                                                    std::move(options), *metrics);
  server::Extras extras = make_extras ? make_extras(*service) : server::Extras();
  return app.open(std::move(metrics), std::move(service), std::move(extras));
}

}  // namespace sluice::cli
