#include "cli/environment.h"

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>

#include "backends/backends.h"
#include "base/cpu_count.h"
#include "cli/commands.h"
#include "cli/devices.h"
#include "cli/memory.h"

namespace sluice::cli {
namespace {

// What follows `separator` on the first line that starts with `key`.
std::string read_entry(const char* file, std::string_view key, char separator) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (!line.starts_with(key)) continue;
    std::erase(line, '"');
    return line.substr(std::min(line.size(), line.find_first_not_of(' ', line.find(separator) + 1)));
  }
  return "unknown";
}

std::string cpu_name() { return read_entry("/proc/cpuinfo", "model name", ':'); }

int collect_env(const Command& /*command*/, const Settings& /*settings*/) {
  utsname system{};
  uname(&system);
  fmt::print("sluice: {}\ncompiler: {}\nsystem: {}, {} {} {}\n", SLUICE_VERSION, __VERSION__,
             read_entry("/etc/os-release", "PRETTY_NAME", '='), system.sysname, system.release,
             system.machine);
  fmt::print("cpu: {}\nthreads: {}\ninstruction sets: {}\navailable memory: {}\n", cpu_name(), usable_cores(),
             fmt::join(cpu_instruction_sets(), ", "), bytes_text(available_memory()));
  fmt::print("devices:\n{}", device_table());
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!text.starts_with("VLLM_") && !text.starts_with("SLUICE_") && !text.starts_with("HF_")) continue;
    const std::string_view name = text.substr(0, text.find('='));
    bool secret = text.find('@') != std::string_view::npos;  // an address with a password in it
    for (const char* word : {"KEY", "TOKEN", "SECRET", "PASSWORD"})
      secret = secret || name.find(word) != std::string_view::npos;
    fmt::print("{}\n", secret ? fmt::format("{}=(hidden)", name) : std::string(text));
  }
  return 0;
}

int list_devices(const Command& /*command*/, const Settings& /*settings*/) {
  fmt::print("{}", device_table());
  return 0;
}

}  // namespace

std::string machine_summary() {
  return fmt::format("sluice {} on {}, {} kernels", SLUICE_VERSION, cpu_name(),
                     make_cpu_backend({}, std::make_shared<ThreadPool>(1))->kernels());
}

Subcommand devices_command() { return {{"devices", "Lists what --device can name."}, list_devices}; }

Subcommand collect_env_command() {
  return {{"collect-env", "Prints facts about this machine for a bug report."}, collect_env};
}

}  // namespace sluice::cli
