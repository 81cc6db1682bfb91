#include "llm/loading/devices.h"

#include <fmt/format.h>
#include <glob.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <cstdlib>
#include <filesystem>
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

template <typename Device>
void add_once(const Device& device, std::string_view setting, std::vector<Device>& chosen) {
  if (std::ranges::count(chosen, device.name, &Device::name) > 0)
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

// The CUDA backend's GPUs, or why it has none.
std::pair<std::vector<cuda::DeviceInfo>, std::string> cuda_gpus() {
  try {
    return {cuda::devices(), ""};
  } catch (const cuda::Missing& missing) {
    return {{}, missing.what()};
  }
}

// For the end of a message that says that the devices are not there.
std::string cuda_advice(const std::string& given) {
  const std::string reason = normalized_name(given).starts_with("cuda") ? cuda_gpus().second : "";
  return reason.empty() ? "" : "; " + reason;
}

// None unless all are there.
template <typename Device>
std::vector<Device> find_all(const std::string& given, const std::vector<Device>& all) {
  std::vector<Device> chosen;
  for (const std::string& name : split_names(given)) {
    const auto found =
        std::ranges::find(all, name, [](const auto& one) { return normalized_name(one.name); });
    if (found == all.end()) return {};
    add_once(*found, "--device", chosen);
  }
  return chosen;
}

Devices named_devices(const std::string& given, const Devices& all) {
  if (Devices chosen = find_all(given, all); !chosen.empty()) return chosen;
  std::vector<std::string> names = {"cpu"};
  for (const cuda::DeviceInfo& device : cuda_gpus().first) names.push_back(device.name);
  for (const ggml::DeviceInfo& device : all) names.push_back(device.name);
  const bool names_cpu = std::ranges::count(split_names(given), "cpu") > 0;
  throw ConfigError(fmt::format("--device is {}, but this machine has only {}{}; {}", quote(given),
                                fmt::join(names, ", "), cuda_advice(given),
                                names_cpu ? "cpu cannot be one of several" : "see docs/gpu.md"));
}

// Those that --device-ids numbers, or else as many as the parallel sizes ask for.
template <typename Device>
std::vector<Device> counted_devices(const EngineArgs& args, std::vector<Device> gpus) {
  if (args.device.device_ids.empty() || gpus.empty()) {
    gpus.resize(std::min<size_t>(gpus.size(), world_size(args.parallel)));
    return gpus;
  }
  std::vector<Device> chosen;
  for (const std::string& id : args.device.device_ids) {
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
    if (normalized_name(given).starts_with("cuda") && !cuda_gpus().first.empty()) return {};
    throw ConfigError(fmt::format("--device is {}, but {}{}. See docs/gpu.md.", quote(given), missing.what(),
                                  cuda_advice(given)));
  }
}

// CUDA0 is how ggml writes the card that vLLM and the CUDA backend call cuda:0.
bool is_ggmls_name(const std::string& given) {
  if (!given.starts_with("CUDA") || given.find(':') != std::string::npos) return false;
  try {
    return !find_all(given, ggml::devices()).empty();
  } catch (const ggml::Missing&) {
    return false;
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

std::vector<cuda::DeviceInfo> choose_cuda_devices(const EngineArgs& args) {
  const std::string name = normalized_name(args.device.device);
  if (name != "auto" && !name.starts_with("cuda")) return {};
  const std::vector<cuda::DeviceInfo> all = cuda_gpus().first;
  if (name == "auto" || name == "cuda") return counted_devices(args, all);
  return is_ggmls_name(args.device.device) ? std::vector<cuda::DeviceInfo>()
                                           : find_all(args.device.device, all);
}

Devices choose_devices(const EngineArgs& args) {
  const DeviceConfig& config = args.device;
  const std::string name = normalized_name(config.device);
  if (name == "cpu" || !choose_cuda_devices(args).empty()) return {};
  Devices gpus;
  if (name == "auto") {
    if (std::filesystem::exists("/dev/nvidiactl"))
      log::info("the CUDA backend is not used: " + cuda_gpus().second);
    gpus = detected_gpus();
  } else {
    const Devices all = all_devices(config.device);
    std::ranges::copy_if(all, std::back_inserter(gpus),
                         [&](const auto& one) { return normalized_name(one.driver) == name; });
    if (gpus.empty()) return named_devices(config.device, all);
  }
  return counted_devices(args, gpus);
}

}  // namespace sluice::llm
