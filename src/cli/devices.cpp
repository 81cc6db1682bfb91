#include "cli/devices.h"

#include <fmt/format.h>
#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "backends/backends.h"
#include "base/cpu_count.h"
#include "base/log.h"
#include "cli/memory.h"
#include "cli/values.h"

namespace sluice::cli {
namespace {

using Devices = std::vector<ggml::DeviceInfo>;
using Kind = ggml::DeviceInfo::Kind;

// Opening ggml starts its drivers, which would slow every start on a machine with no GPU.
bool may_have_gpu() {
  glob_t found{};
  const bool has_node = glob("/dev/{nvidiactl,kfd,dxg,dri/renderD*}", GLOB_BRACE, nullptr, &found) == 0;
  globfree(&found);
  return has_node || std::getenv("GGML_VK_VISIBLE_DEVICES") != nullptr;
}

// One card can be listed by two drivers, so only the first driver counts. Most integrated GPUs are slower
// than the CPU beside them; NVIDIA's are not.
Devices default_gpus(Devices all) {
  std::erase_if(all, [](const auto& device) { return device.kind != Kind::kGpu && device.driver != "CUDA"; });
  const std::string driver = all.empty() ? "" : all.front().driver;
  std::erase_if(all, [&](const auto& device) { return device.driver != driver; });
  return all;
}

Devices detected_gpus() {
  try {
    return may_have_gpu() ? default_gpus(ggml::devices()) : Devices();
  } catch (const ggml::Missing& missing) {
    log::info(fmt::format("no GPU is used: {}", missing.what()));
    return {};
  }
}

// vLLM writes CUDA0 as cuda:0.
std::string plain_name(std::string_view name) {
  std::string plain = lower_case(name);
  std::erase_if(plain, [](char letter) { return letter == ':' || letter == ' '; });
  return plain;
}

void add_once(const ggml::DeviceInfo& device, std::string_view flag, Devices& chosen) {
  if (std::ranges::count(chosen, device.name, &ggml::DeviceInfo::name) > 0)
    throw UsageError(fmt::format("{} names {} twice", flag, device.name));
  chosen.push_back(device);
}

Devices named_devices(const std::string& given, const Devices& all) {
  Devices chosen;
  for (const std::string_view name : words(given, ',')) {
    const auto found =
        std::ranges::find(all, plain_name(name), [](const auto& one) { return plain_name(one.name); });
    if (found == all.end()) {
      chosen.clear();
      break;
    }
    add_once(*found, "--device", chosen);
  }
  if (!chosen.empty()) return chosen;
  std::vector<std::string_view> names = {"cpu"};
  for (const ggml::DeviceInfo& device : all) names.push_back(device.name);
  const bool names_cpu =
      std::ranges::any_of(words(given, ','), [](std::string_view name) { return plain_name(name) == "cpu"; });
  throw UsageError(fmt::format("--device is {}, but this machine has only {}; {}", api::excerpt(given),
                               fmt::join(names, ", "),
                               names_cpu ? "cpu cannot be one of several" : "see docs/gpu.md"));
}

Devices numbered_devices(std::string ids, const Devices& gpus) {
  std::erase(ids, ' ');
  Devices chosen;
  for (const std::string_view id : words(ids, ',')) {
    size_t number = 0;
    while (number < gpus.size() && std::to_string(number) != id) ++number;
    if (number == gpus.size()) {
      throw UsageError(fmt::format("--device-ids names {}, but there are {} GPUs, numbered from 0",
                                   api::excerpt(id), gpus.size()));
    }
    add_once(gpus[number], "--device-ids", chosen);
  }
  return chosen;
}

Devices all_devices(const std::string& given) {
  try {
    return ggml::devices();
  } catch (const ggml::Missing& missing) {
    throw UsageError(
        fmt::format("--device is {}, but {}. See docs/gpu.md.", api::excerpt(given), missing.what()));
  }
}

}  // namespace

int parallel_size(const Settings& settings) {
  return settings.integer("--tensor-parallel-size") * settings.integer("--pipeline-parallel-size");
}

Devices choose_devices(const Settings& settings) {
  const std::string given = settings.text("--device");
  const std::string name = plain_name(given);
  if (name == "cpu") return {};
  Devices gpus;
  if (name == "auto") {
    gpus = detected_gpus();
  } else {
    const Devices all = all_devices(given);
    std::ranges::copy_if(all, std::back_inserter(gpus),
                         [&](const auto& one) { return plain_name(one.driver) == name; });
    if (gpus.empty()) return named_devices(given, all);
  }
  if (settings.given("--device-ids") && !gpus.empty())
    return numbered_devices(settings.text("--device-ids"), gpus);
  gpus.resize(std::min<size_t>(gpus.size(), parallel_size(settings)));
  return gpus;
}

std::string device_table() {
  const auto row = [](std::string_view name, std::string_view memory, std::string_view description) {
    return fmt::format("{:<10} {:<28} {}\n", name, memory, description);
  };

  std::string table =
      row("cpu", bytes_text(available_memory()) + " free",
          fmt::format("sluice's own kernels: {}, {} threads",
                      make_cpu_backend({}, std::make_shared<ThreadPool>(1))->kernels(), usable_cores()));
  try {
    const Devices all = ggml::devices();
    for (const ggml::DeviceInfo& device : all) {
      table +=
          row(device.name,
              fmt::format("{} free of {}", bytes_text(device.free_bytes), bytes_text(device.total_bytes)),
              device.description);
    }
    const Devices gpus = default_gpus(all);
    return table + fmt::format("\nggml is {}, and --device auto takes {}.\n", ggml::version(),
                               gpus.empty() ? "cpu" : gpus.front().name);
  } catch (const ggml::Missing& missing) {
    return table + fmt::format("\nNo GPU can be used: {}.\n", missing.what());
  }
}

}  // namespace sluice::cli
