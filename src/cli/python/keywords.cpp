#include "cli/python/keywords.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <climits>

#include "base/log.h"
#include "cli/engine_args.h"
#include "cli/serve_flags.h"

namespace sluice::python {
namespace {

constexpr std::array<std::string_view, 3> kServerSections = {"APIs", "Several models", "Network and access"};
// Exceptions to the rule of their sections.
constexpr std::array<std::string_view, 4> kEngineFlags = {"--served-model-name", "--stream-interval",
                                                          "--record", "--replay"};
constexpr std::array<std::string_view, 11> kServerFlags = {"--log-format",
                                                           "--tool-server",
                                                           "--max-tool-calls",
                                                           "--tool-timeout",
                                                           "--enable-lora-routes",
                                                           "--dry-run",
                                                           "--uvicorn-log-level",
                                                           "--disable-uvicorn-access-log",
                                                           "--disable-access-log-for-endpoints",
                                                           "--otlp-traces-endpoint",
                                                           "--kv-events-config"};

const cli::Command& command() {
  static const cli::Command instance{"serve", "", "--model", cli::serve_sections()};
  return instance;
}

bool is_for_server(const cli::FlagSection& section, const cli::Flag& flag) {
  if (std::ranges::count(kServerSections, section.title) > 0)
    return std::ranges::count(kEngineFlags, flag.name()) == 0;
  return std::ranges::count(kServerFlags, flag.name()) > 0;
}

}  // namespace

EngineArgs read_keywords(const Keywords& keywords) {
  cli::Settings given(command());
  // The package holds requests back itself, and has no client to retry one that is turned away.
  given.set("--max-num-queued-reqs", std::to_string(INT_MAX));
  for (const auto& [name, values] : keywords) given.set("--" + name, values);
  const cli::Resolved resolved = cli::resolve_serve_settings(command(), given);
  for (const std::string& note : resolved.notes) log::warning(note);
  for (const cli::FlagSection& section : command().sections) {
    for (const cli::Flag& flag : section.flags) {
      if (is_for_server(section, flag) && given.given(flag.name()))
        log::warning(fmt::format("{}: no effect. It is a setting of the HTTP server.", flag.name()));
    }
  }
  return cli::engine_args(resolved.settings);
}

std::vector<cli::Flag> engine_flags() {
  std::vector<cli::Flag> flags;
  for (const cli::FlagSection& section : command().sections) {
    std::ranges::copy_if(section.flags, std::back_inserter(flags),
                         [&](const cli::Flag& flag) { return !is_for_server(section, flag); });
  }
  return flags;
}

}  // namespace sluice::python
