#include "cli/startup.h"

#include <fmt/core.h>
#include <unistd.h>

#include <csignal>

#include "base/log.h"
#include "cli/engine_args.h"
#include "llm/loading/load.h"
#include "server/cache_events.h"

namespace sluice::cli {

void exit_on_stop_signals() {
  if (getpid() != 1) return;
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int which) { _exit(128 + which); });
}

void log_settings(const Resolved& resolved) {
  log::set_level(resolved.settings.text("--log-level"));
  log::info(fmt::format("sluice {}, non-default settings: {}", SLUICE_VERSION,
                        api::to_json(resolved.settings.to_json(true))));
  for (const std::string& note : resolved.notes) log::info(note);
}

server::LoadModel model_loader(const Settings& settings) {
  return [args = engine_args(settings),
          events = settings.value("--kv-events-config")](llm::StatLogger& stat_logger) {
    const auto publish = [&] {
      return server::make_cache_event_publisher(api::Field(events, "--kv-events-config"));
    };
    return llm::load(args, {&stat_logger, publish});
  };
}

}  // namespace sluice::cli
