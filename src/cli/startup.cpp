#include "cli/startup.h"

#include <fmt/core.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "base/log.h"
#include "base/log_format.h"
#include "cli/engine_args.h"
#include "cli/server_options.h"
#include "server/cache_events.h"

namespace sluice::cli {

void exit_on_stop_signals() {
  if (getpid() != 1) return;
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int which) { _exit(128 + which); });
}

void log_settings(const Resolved& resolved) {
  if (resolved.settings.text("--log-format") == "json") log::use_json();
  log::set_level(resolved.settings.text("--log-level"));
  log::info(fmt::format("sluice {}, non-default settings: {}", SLUICE_VERSION,
                        api::to_json(resolved.settings.to_json(true))));
  for (const std::string& note : resolved.notes) log::info(note);
}

server::ModelSpec model_spec(const Settings& settings) {
  const auto publish = [events = settings.value("--kv-events-config")] {
    return server::make_cache_event_publisher(api::Field(events, "--kv-events-config"));
  };
  return {app_options(settings), engine_args(settings), {.make_cache_observer = publish}};
}

bool is_in_container() {
  return std::getenv("container") != nullptr || std::getenv("KUBERNETES_SERVICE_HOST") != nullptr ||
         ::access("/.dockerenv", F_OK) == 0 || ::access("/run/.containerenv", F_OK) == 0;
}

}  // namespace sluice::cli
