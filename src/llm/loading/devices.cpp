#include "llm/loading/devices.h"

#include <fmt/format.h>
#include <glob.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <cstdlib>
#include <sstream>

#include "base/log.h"
#include "llm/validation/checks.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

using Devices = std::vector<ggml::DeviceInfo>;

// Opening ggml starts its drivers, which would slow every start on a machine with no GPU.
bool may_have_gpu() {
  glob_t found{};
  const bool has_node = glob("/dev/{nvidiactl,kfd,dxg,dri/renderD*}", GLOB_BRACE, nullptr, &found) == 0;
  globfree(&found);
  return has_node || std::getenv("GGML_VK_VISIBLE_DEVICES") != nullptr;
}

Devices detected_gpus() {
  try {
    return may_have_gpu() ? default_gpus(ggml::devices()) : Devices();
  } catch (const ggml::Missing& missing) {
    log::info(fmt::format("no GPU is used: {}", missing.what()));
    return {};
  }
}

void add_once(const ggml::DeviceInfo& device, std::string_view setting, Devices& chosen) {
  if (std::ranges::count(chosen, device.name, &ggml::DeviceInfo::name) > 0)
    throw ConfigError(fmt::format("{} names {} twice", setting, device.name));
  chosen.push_back(device);
}

std::vector<std::string> split_names(const std::string& list) {
  std::vector<std::string> names;
  std::istringstream stream(list);
  for (std::string name; std::getline(stream, name, ',');) {
    if (!name.empty()) names.push_back(normalized_name(name));
  }
  return names;
}

Devices named_devices(const std::string& given, const Devices& all) {
  const std::vector<std::string> requested = split_names(given);
  Devices chosen;
  for (const std::string& name : requested) {
    const auto found =
        std::ranges::find(all, name, [](const auto& one) { return normalized_name(one.name); });
    if (found == all.end()) {
      chosen.clear();
      break;
    }
    add_once(*found, "--device", chosen);
  }
  if (!chosen.empty()) return chosen;
  std::vector<std::string_view> names = {"cpu"};
  for (const ggml::DeviceInfo& device : all) names.push_back(device.name);
  const bool names_cpu = std::ranges::count(requested, "cpu") > 0;
  throw ConfigError(fmt::format("--device is {}, but this machine has only {}; {}", quote(given),
                                fmt::join(names, ", "),
                                names_cpu ? "cpu cannot be one of several" : "see docs/gpu.md"));
}

Devices numbered_devices(const std::vector<std::string>& ids, const Devices& gpus) {
  Devices chosen;
  for (const std::string& id : ids) {
    size_t number = 0;
    while (number < gpus.size() && std::to_string(number) != id) ++number;
    if (number == gpus.size()) {
      throw ConfigError(fmt::format("--device-ids names {}, but there are {} GPUs, numbered from 0",
                                    quote(id), gpus.size()));
    }
    add_once(gpus[number], "--device-ids", chosen);
  }
  return chosen;
}

Devices all_devices(const std::string& given) {
  try {
    return ggml::devices();
  } catch (const ggml::Missing& missing) {
    throw ConfigError(fmt::format("--device is {}, but {}. See docs/gpu.md.", quote(given), missing.what()));
  }
}

}  // namespace

std::string normalized_name(std::string_view device) {
  std::string name = boost::to_lower_copy(std::string(device), std::locale::classic());
  std::erase_if(name, [](char letter) { return letter == ':' || letter == ' '; });
  return name;
}

// One card can be listed by two drivers, so only the first driver counts. Most integrated GPUs are slower
// than the CPU beside them; NVIDIA's are not.
Devices default_gpus(Devices all) {
  std::erase_if(all, [](const auto& device) {
    return device.kind != ggml::DeviceInfo::Kind::kGpu && device.driver != "CUDA";
  });
  const std::string driver = all.empty() ? "" : all.front().driver;
  std::erase_if(all, [&](const auto& device) { return device.driver != driver; });
  return all;
}

int world_size(const ParallelConfig& config) {
  return config.tensor_parallel_size * config.pipeline_parallel_size;
}

Devices choose_devices(const EngineArgs& args) {
  const DeviceConfig& config = args.device;
  const std::string name = normalized_name(config.device);
  if (name == "cpu") return {};
  Devices gpus;
  if (name == "auto") {
    gpus = detected_gpus();
  } else {
    const Devices all = all_devices(config.device);
    std::ranges::copy_if(all, std::back_inserter(gpus),
                         [&](const auto& one) { return normalized_name(one.driver) == name; });
    if (gpus.empty()) return named_devices(config.device, all);
  }
  if (!config.device_ids.empty() && !gpus.empty()) return numbered_devices(config.device_ids, gpus);
  gpus.resize(std::min<size_t>(gpus.size(), world_size(args.parallel)));
  return gpus;
}

}  // namespace sluice::llm
