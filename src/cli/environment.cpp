#include "cli/environment.h"

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>

#include "backends/backends.h"
#include "base/available_memory.h"
#include "base/cpu_binding.h"
#include "base/cpu_count.h"
#include "cli/commands.h"
#include "llm/loading/devices.h"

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

std::string cpu_kernels() { return make_cpu_backend({}, std::make_shared<ThreadPool>(1))->kernels(); }

size_t default_threads() { return place_threads(read_topology(), {}, cgroup_quota()).threads.size(); }

std::string device_table() {
  const auto row = [](std::string_view name, std::string_view memory, std::string_view description) {
    return fmt::format("{:<10} {:<28} {}\n", name, memory, description);
  };
  std::string table =
      row("cpu", bytes_text(available_memory()) + " free",
          fmt::format("sluice's own kernels: {}, {} threads", cpu_kernels(), default_threads()));
  std::string taken;
  std::string missing_parts;
  try {
    for (const cuda::DeviceInfo& device : cuda::devices()) {
      table +=
          row(device.name, bytes_text(device.total_bytes),
              fmt::format("sluice's own kernels: {}, sm_{}", device.description, device.compute_capability));
      if (taken.empty()) taken = device.name;
    }
  } catch (const cuda::Missing& missing) {
    missing_parts = fmt::format("The CUDA backend cannot be used: {}.\n", missing.what());
  }
  try {
    const std::vector<ggml::DeviceInfo> all = ggml::devices();
    for (const ggml::DeviceInfo& device : all) {
      table +=
          row(device.name,
              fmt::format("{} free of {}", bytes_text(device.free_bytes), bytes_text(device.total_bytes)),
              device.description);
    }
    const std::vector<ggml::DeviceInfo> gpus = llm::default_gpus(all);
    if (taken.empty()) taken = gpus.empty() ? "cpu" : gpus.front().name;
    return table + fmt::format("\n{}ggml is {}, and --device auto takes {}.\n", missing_parts,
                               ggml::version(), taken);
  } catch (const ggml::Missing& missing) {
    if (!taken.empty()) return table + fmt::format("\n--device auto takes {}.\n", taken);
    return table + fmt::format("\n{}No GPU can be used: {}.\n", missing_parts, missing.what());
  }
}

int collect_env(const Command& /*command*/, const Settings& /*settings*/) {
  utsname system{};
  uname(&system);
  fmt::print("sluice: {}\ncompiler: {}\nsystem: {}, {} {} {}\n", SLUICE_VERSION, __VERSION__,
             read_entry("/etc/os-release", "PRETTY_NAME", '='), system.sysname, system.release,
             system.machine);
  fmt::print("cpu: {}\nthreads: {}\ninstruction sets: {}\navailable memory: {}\n", cpu_name(),
             default_threads(), fmt::join(cpu_instruction_sets(), ", "), bytes_text(available_memory()));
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
  return fmt::format("sluice {} on {}, {} kernels", SLUICE_VERSION, cpu_name(), cpu_kernels());
}

Subcommand devices_command() { return {{"devices", "Lists what --device can name."}, list_devices}; }

Subcommand collect_env_command() {
  return {{"collect-env", "Prints facts about this machine for a bug report."}, collect_env};
}

}  // namespace sluice::cli
