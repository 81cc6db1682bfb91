#include <fmt/core.h>
#include <semaphore.h>

#include <chrono>
#include <csignal>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/engine_args.h"
#include "cli/server_options.h"
#include "cli/startup.h"
#include "distributed/mpi/tensor_parallel.h"
#include "llm/loading/load.h"
#include "llm/loading/model_files.h"
#include "server/app.h"

namespace sluice::cli {
namespace {

using Clock = std::chrono::steady_clock;

sem_t signalled;

void catch_stop_signals() {
  sem_init(&signalled, 0, 0);
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { sem_post(&signalled); });
}

// False if the time ran out first.
bool await_signal(double seconds) {
  const auto deadline = Clock::now().time_since_epoch() + std::chrono::duration<double>(seconds);
  const int64_t nanoseconds = std::chrono::duration_cast<std::chrono::nanoseconds>(deadline).count();
  const timespec until{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  while (sem_clockwait(&signalled, CLOCK_MONOTONIC, &until) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void log_until_signal(const Settings& settings, server::Serving& serving) {
  const double interval = settings.number("--log-stats-interval");
  while (!await_signal(interval)) {
    const std::string summary = serving.metrics().summary(serving.async_llm().engine().stats(), interval);
    if (!summary.empty() && !settings.on("--disable-log-stats")) log::info(summary);
  }
}

void drain(server::HttpServer& http, const llm::RequestQueue& queue, double seconds) {
  constexpr double kPollSeconds = 0.02;
  constexpr double kFarewellSeconds = 1;  // for the errors to reach their clients
  log::info(
      fmt::format("shutting down: open requests have {} s to finish; signal again to stop now", seconds));
  const Clock::time_point start = Clock::now();
  while (http.open_requests() + queue.size() > 0) {
    if (seconds_since(start) >= seconds || await_signal(kPollSeconds)) {
      log::warning(fmt::format("{} sequences were cut off", queue.size()));
      http.cut_off();
      const Clock::time_point cut = Clock::now();
      while (http.open_requests() > 0 && seconds_since(cut) < kFarewellSeconds &&
             !await_signal(kPollSeconds)) {
      }
      return;
    }
  }
}

int print_settings(const Resolved& resolved) {
  json::object values = resolved.settings.to_json(false);
  const std::vector<std::string> names = model_names(resolved.settings);
  values["served_model_name"] = json::array(names.begin(), names.end());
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
  const Resolved resolved = resolve_serve_settings(command, command_line);
  const Settings& settings = resolved.settings;
  if (settings.on("--dry-run")) return print_settings(resolved);
  std::signal(SIGPIPE, SIG_IGN);
  if (mpi::world_size() > 1 && settings.given("--replay"))
    throw UsageError("--replay has no weights to divide among ranks; run it without mpirun");
  if (mpi::world_rank() > 0) {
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
  if (!http.is_local() && options.access.api_keys.empty() && listening.tls.client_certificates < 2) {
    log::warning(fmt::format("{} is open to the network with no --api-key: anyone who reaches it can use it",
                             http.address()));
  }
  server::Serving& serving = app.open(model_loader(settings));
  catch_stop_signals();
  log::info(fmt::format("serving {} on {}, ready in {:.2f} s", options.model_names.front(), http.address(),
                        seconds_since(start)));

  log_until_signal(settings, serving);
  app.drain();
  drain(http, serving.async_llm().queue(), settings.number("--shutdown-timeout"));
  http.stop();
  app.stop_workers();
  return 0;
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

Subcommand download_command() {
  FlagSection flags{"Flags"};
  const Command serve = serve_command().command;
  for (const char* name : {"--model", "--revision", "--download-dir", "--hf-token"})
    flags.flags.push_back(*find_flag(serve, name));
  return {{"download", "Fetches a model into the hub cache, and prints where it is.", "--model", {flags}},
          download};
}

}  // namespace sluice::cli
