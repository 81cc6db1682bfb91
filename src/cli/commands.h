// The subcommands. Each returns the exit status, and may throw an exception with a line for the user.
#pragma once

#include <vector>

#include "cli/flag.h"
#include "cli/settings.h"

namespace sluice::cli {

struct Subcommand {
  Command command;
  int (*run)(const Command& command, const Settings& settings);
};

Subcommand serve_command();
Subcommand download_command();
Subcommand plan_command();
Subcommand models_command();
Subcommand parse_command();
Subcommand chat_command();
Subcommand complete_command();
Subcommand bench_serve_command();
Subcommand bench_throughput_command();
Subcommand bench_latency_command();
Subcommand bench_startup_command();
Subcommand check_command();
Subcommand run_batch_command();
Subcommand launch_command();
Subcommand launch_render_command();
Subcommand devices_command();
Subcommand collect_env_command();
Subcommand completion_command();
Subcommand man_command();

// All of them, in the order of `sluice --help`.
std::vector<Subcommand> subcommands();

// For the commands that talk to a running server: --url, --api-key and --model.
FlagSection connection_flags();
std::string api_key(const Settings& settings);

}  // namespace sluice::cli
