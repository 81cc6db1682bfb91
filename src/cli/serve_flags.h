// The flags and variables of `sluice serve`, which every command that loads a model shares.
#pragma once

#include <string>
#include <vector>

#include "cli/flag.h"
#include "cli/settings.h"

namespace sluice::cli {

std::vector<FlagSection> serve_sections();
std::vector<FlagSection> supported_sections();
std::vector<FlagSection> device_sections();
// False for sluice's own flags, and for those that vLLM has removed.
bool is_vllm_flag(std::string_view spelling);

struct Resolved {
  Settings settings;
  std::vector<std::string> notes;
};

enum class Serves { kOne, kOneOrSeveral };  // models; the second lets --models stand in for MODEL

// Lays the command line over the --config file, and that over the VLLM_ variables. Throws UsageError.
Resolved resolve_serve_settings(const Command& command, const Settings& command_line,
                                Serves serves = Serves::kOne);

// The whole of docs/flags.md.
std::string flags_page(const Command& command);

// Sets what a vLLM config file sets. Throws UsageError, naming the file and line.
void read_config_file(const std::string& path, Settings& settings);

}  // namespace sluice::cli
