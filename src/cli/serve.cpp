#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <functional>

#include "base/log.h"
#include "base/log_format.h"
#include "cli/commands.h"
#include "cli/engine_args.h"
#include "cli/kv_transfer_config.h"
#include "cli/models_file.h"
#include "cli/server_options.h"
#include "cli/service_manager.h"
#include "cli/signals.h"
#include "cli/startup.h"
#include "distributed/mpi/tensor_parallel.h"
#include "llm/loading/load.h"
#include "llm/loading/model_files.h"
#include "server/routes.h"

namespace sluice::cli {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Nothing changes unless all of it can.
void reload(const Command& command, const Settings& command_line, const Settings& running, server::App& app,
            server::HttpServer& http, bool& has_keys) {
  notify_service_manager("RELOADING=1");
  try {
    const Settings settings = resolve_serve_settings(command, command_line, Serves::kOneOrSeveral).settings;
    const std::vector<std::string> keys = settings.list("--api-key");
    const server::TlsOptions tls = http_options(settings).tls;
    if (keys.empty() && has_keys)
      throw UsageError("--api-key is gone, and only a restart opens the server to all");
    if (tls.certificate_file.empty() != running.text("--ssl-certfile").empty())
      throw UsageError("only a restart turns HTTPS on or off");
    if (!tls.certificate_file.empty()) http.reload_tls(tls);
    app.set_api_keys(keys);
    has_keys = !keys.empty();
    log::info(fmt::format("reloaded {} API keys{}; other settings need a restart", keys.size(),
                          tls.certificate_file.empty() ? "" : " and the certificate"));
  } catch (const std::exception& error) {
    log::error(fmt::format("nothing was reloaded: {}", error.what()));
  }
  notify_service_manager("READY=1");
}

void log_stats(const server::Models& models, double seconds) {
  for (const std::unique_ptr<server::Serving>& model : models.all()) {
    const std::string summary = model->metrics().summary(model->stats(), seconds);
    if (!summary.empty())
      log::info(models.all().size() > 1 ? fmt::format("{}: {}", model->name(), summary) : summary);
  }
}

void run_until_stopped(const Settings& settings, const server::Models& models, const server::HttpServer& http,
                       const std::function<void()>& on_reload) {
  const double interval = settings.number("--log-stats-interval");
  const std::optional<double> watchdog = watchdog_seconds();
  for (Clock::time_point logged = Clock::now();;) {
    if (watchdog && http.is_responsive() && !models.is_stalled()) notify_service_manager("WATCHDOG=1");
    const Signal signal =
        await_signal(std::clamp(interval - seconds_since(logged), 0.0, watchdog ? *watchdog / 3 : interval));
    if (signal == Signal::kStop) return;
    if (signal == Signal::kReload) on_reload();
    if (const double passed = seconds_since(logged); passed >= interval) {
      logged = Clock::now();
      if (!settings.on("--disable-log-stats")) log_stats(models, passed);
    }
  }
}

void drain(server::HttpServer& http, const server::Models& models, double seconds) {
  constexpr double kPollSeconds = 0.02;
  constexpr double kFarewellSeconds = 1;  // for the errors to reach their clients
  log::info(
      fmt::format("shutting down: open requests have {} s to finish; signal again to stop now", seconds));
  const Clock::time_point start = Clock::now();
  while (http.open_requests() + models.open_sequences() > 0) {
    if (seconds_since(start) >= seconds || await_signal(kPollSeconds) == Signal::kStop) {
      log::warning(fmt::format("{} sequences were cut off", models.open_sequences()));
      http.cut_off();
      const Clock::time_point cut = Clock::now();
      while (http.open_requests() > 0 && seconds_since(cut) < kFarewellSeconds &&
             await_signal(kPollSeconds) != Signal::kStop) {
      }
      return;
    }
  }
}

void warn_of_reach(const server::HttpServer& http, const server::HttpOptions& listening,
                   const server::Options& options) {
  if (!http.is_local() && options.access.api_keys.empty() && listening.tls.client_certificates < 2) {
    log::warning(fmt::format("{} is open to the network with no --api-key: anyone who reaches it can use it",
                             http.address()));
  }
  if (http.is_local() && listening.unix_socket.empty() && is_in_container()) {
    log::info(
        fmt::format("{} is this container's loopback address, which a published port does not reach; "
                    "to be reached from outside it, add --host 0.0.0.0",
                    http.address()));
  }
}

server::ModelsSpec models_spec(const Settings& settings, const std::vector<ModelEntry>& entries) {
  if (entries.empty()) return {{model_spec(settings)}};
  server::ModelsSpec spec{.loads_on_demand = true};
  if (settings.given("--models-memory-bytes")) spec.budget_bytes = settings.size("--models-memory-bytes");
  for (const ModelEntry& entry : entries) {
    for (const std::string& note : entry.resolved.notes) log::info(fmt::format("{}: {}", entry.name, note));
    spec.models.emplace_back(model_spec(entry.resolved.settings)).pinned = entry.pinned;
  }
  return spec;
}

json::object given_settings(const std::vector<ModelEntry>& entries) {
  json::object models;
  for (const ModelEntry& entry : entries) {
    json::object given = entry.resolved.settings.to_json(true);
    given.erase("models");
    given["pinned"] = entry.pinned;
    given["notes"] = json::array(entry.resolved.notes.begin(), entry.resolved.notes.end());
    models[entry.name] = std::move(given);
  }
  return models;
}

int print_settings(const Resolved& resolved, const std::vector<ModelEntry>& entries) {
  kv_transfer_config(resolved.settings);  // so that a connector that sluice lacks is refused here too
  json::object values = resolved.settings.to_json(false);
  const std::vector<std::string> names = model_names(resolved.settings);
  values["served_model_name"] = json::array(names.begin(), names.end());
  if (!entries.empty()) {
    values["served_model_name"] = nullptr;
    values["models"] = given_settings(entries);
  }
  values["notes"] = json::array(resolved.notes.begin(), resolved.notes.end());
  std::string_view before = "{";
  for (const auto& entry : values) {
    fmt::print("{}\n  \"{}\": {}", std::exchange(before, ","), std::string_view(entry.key()),
               api::to_json(entry.value()));
  }
  fmt::print("\n}}\n");
  for (const std::string& note : resolved.notes) fmt::print(stderr, "{}\n", note);
  return 0;
}

int serve(const Command& command, const Settings& command_line) {
  const Clock::time_point start = Clock::now();
  const Resolved resolved = resolve_serve_settings(command, command_line, Serves::kOneOrSeveral);
  const Settings& settings = resolved.settings;
  const std::vector<ModelEntry> entries = settings.given("--models")
                                              ? read_models_file(command, command_line, resolved)
                                              : std::vector<ModelEntry>();
  if (settings.on("--dry-run")) return print_settings(resolved, entries);
  std::signal(SIGPIPE, SIG_IGN);
  catch_reload_signal();
  if (mpi::world_size() > 1 && !entries.empty())
    throw UsageError("ranks share one model, so --models cannot run under mpirun");
  if (mpi::world_size() > 1 && settings.given("--replay"))
    throw UsageError("--replay has no weights to divide among ranks; run it without mpirun");
  if (mpi::world_rank() > 0) {
    if (settings.text("--log-format") == "json") log::use_json();
    log::set_level("warning");
    llm::run_worker_rank(engine_args(settings));
    return 0;
  }
  log_settings(resolved);

  // Listening comes first, so that a port in use is found before a long download.
  const server::Options options = app_options(settings);
  const server::HttpOptions listening = http_options(settings);
  server::App app(options);
  server::HttpServer http(listening, app);
  warn_of_reach(http, listening, options);
  notify_service_manager("STATUS=Loading");
  const server::Models& models = app.open(models_spec(settings, entries));
  catch_stop_signals();
  if (server::serves(models, *server::find_route("POST", "/v1/responses").route))
    log::info(models.front().responses().summary());
  std::vector<std::string_view> names;
  for (const std::unique_ptr<server::Serving>& model : models.all()) names.emplace_back(model->name());
  log::info(fmt::format("serving {} on {}, ready in {:.2f} s", fmt::join(names, ", "), http.address(),
                        seconds_since(start)));
  notify_service_manager("READY=1\nSTATUS=Serving on " + http.address());

  bool has_keys = !options.access.api_keys.empty();
  run_until_stopped(settings, models, http,
                    [&] { reload(command, command_line, settings, app, http, has_keys); });
  notify_service_manager("STOPPING=1");
  app.drain();
  drain(http, models, settings.number("--shutdown-timeout"));
  http.stop();
  if (app.stop_workers()) return 0;
  log::warning("a model was still loading, and is abandoned");
  std::_Exit(0);
}

int download(const Command& /*command*/, const Settings& settings) {
  if (!settings.given("--model")) throw UsageError("no model was given: name a hub id");
  const ModelConfig source = model_source(settings);
  fmt::print("{}\n", llm::locate(source.model, source.revision, true, source).string());
  return 0;
}

}  // namespace

Subcommand serve_command() {
  return {{"serve", "Serves a model over the OpenAI and Anthropic APIs.", "--model", serve_sections()},
          serve};
}

Subcommand launch_render_command() {
  return {{"launch render", "Serves a model with --render-only.", "--model", serve_sections()},
          [](const Command& command, const Settings& given) {
            Settings settings = given;
            settings.set("--render-only", "true");
            return serve(command, settings);
          }};
}

Subcommand download_command() {
  FlagSection flags{"Flags"};
  const Command serve = serve_command().command;
  for (const char* name : {"--model", "--revision", "--download-dir", "--hf-token"})
    flags.flags.push_back(*find_flag(serve, name));
  return {{"download", "Fetches a model into the hub cache, and prints where it is.", "--model", {flags}},
          download};
}

}  // namespace sluice::cli
