#include "cli/main.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "base/log_format.h"
#include "cli/commands.h"
#include "cli/help.h"
#include "cli/serve_flags.h"
#include "cli/startup.h"
#include "hub/hub.h"

namespace sluice::cli {
namespace {

enum ExitStatus { kFailed = 1, kBadUsage = 2, kModelUnavailable = 3 };

bool asks_for_help(const std::string& argument) {
  return argument == "-h" || argument == "--help" || argument.starts_with("--help=");
}

std::string overview(const std::vector<Subcommand>& subcommands) {
  std::string text = "Usage: sluice COMMAND [FLAGS]\n\n";
  for (const Subcommand& entry : subcommands)
    text += fmt::format("  {:<18}{}\n", entry.command.name, entry.command.summary);
  return text + "\n`sluice COMMAND --help` lists a command's flags.\n";
}

int run(const Subcommand& subcommand, std::span<const std::string> arguments) {
  const Command& command = subcommand.command;
  const auto own_end = std::ranges::find(arguments, "--");
  if (const auto help = std::find_if(arguments.begin(), own_end, asks_for_help); help != own_end) {
    const std::string topic = help->substr(std::min(help->size(), std::string_view("--help=").size()));
    fmt::print("{}", topic == "all" && command.sections.size() > 1 ? flags_page(command)
                     : topic.empty() || topic == "all"             ? help_text(command)
                                                                   : help_on(command, topic));
    return 0;
  }
  Settings settings(command);
  settings.read_arguments(arguments);
  return subcommand.run(command, settings);
}

int dispatch(std::span<const std::string> arguments) {
  const std::vector<Subcommand> all = subcommands();
  if (arguments.empty() || asks_for_help(arguments[0])) {
    fmt::print(arguments.empty() ? stderr : stdout, "{}", overview(all));
    return arguments.empty() ? kBadUsage : 0;
  }
  if (arguments[0] == "--version" || arguments[0] == "-v") {
    fmt::print("sluice {}\n", SLUICE_VERSION);
    return 0;
  }
  std::vector<std::string_view> names;
  for (const Subcommand& subcommand : all) {
    const std::vector<std::string_view> name = words(subcommand.command.name);
    if (name.size() <= arguments.size() && std::equal(name.begin(), name.end(), arguments.begin())) {
      return run(subcommand, arguments.subspan(name.size()));
    }
    names.push_back(subcommand.command.name);
  }
  const std::string_view near = nearest(arguments[0], names);
  throw UsageError(
      fmt::format("unknown command {}\n{}", api::excerpt(arguments[0]),
                  near.empty() ? "See `sluice --help`." : fmt::format("Did you mean `sluice {}`?", near)));
}

int exit_status(const std::exception& error) {
  if (dynamic_cast<const ConfigError*>(&error) != nullptr) return kBadUsage;
  return dynamic_cast<const hub::ModelUnavailable*>(&error) != nullptr ? kModelUnavailable : kFailed;
}

}  // namespace

std::vector<Subcommand> subcommands() {
  return {serve_command(),         check_command(),         download_command(),    plan_command(),
          models_command(),        chat_command(),          complete_command(),    launch_render_command(),
          launch_command(),        run_batch_command(),     bench_serve_command(), bench_throughput_command(),
          bench_latency_command(), bench_startup_command(), parse_command(),       devices_command(),
          collect_env_command(),   completion_command(),    man_command()};
}

int main(int count, char** values) {
  exit_on_stop_signals();
  try {
    return dispatch(std::vector<std::string>(values + 1, values + count));
  } catch (const std::exception& error) {
    if (log::uses_json()) {
      log::set_level("error");
      log::error(error.what());
    } else {
      std::fprintf(stderr, "sluice: %s\n", error.what());
    }
    return exit_status(error);
  }
}

}  // namespace sluice::cli
