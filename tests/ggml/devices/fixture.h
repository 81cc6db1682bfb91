// Runs graphs on the devices that SLUICE_TEST_DEVICE names, with commas between.
#pragma once

#include <cstdlib>
#include <sstream>

#include "backend/harness.h"
#include "backends/ggml/backend.h"

namespace sluice::test {

class OnDevice : public WithRandomWeights {
 protected:
  static constexpr int kVocabulary = 50;

  ggml::Options options(bool float32 = true) const {
    ggml::Options chosen{.precision = {.float32 = float32}, .pool = std::make_shared<ThreadPool>(1)};
    std::istringstream names(GetParam());
    for (std::string name; std::getline(names, name, ',');) chosen.devices.push_back(name);
    return chosen;
  }

  static Harness::Compile compiler(const Graph& graph, const ggml::Options& chosen) {
    return [&graph, chosen](Limits limits) {
      limits.blocks.resize(ggml::footprint(graph, limits, chosen).layout.groups.size(),
                           limits.blocks.front());
      return ggml::compile(graph, limits, chosen);
    };
  }

  // GPUs multiply matrices in f16 or TF32 when there are many rows, whatever the weights' type.
  double bound(double on_cpu, double on_gpu) const {
    return GetParam() == ggml::kCpuDeviceName ? on_cpu : on_gpu;
  }
};

inline std::string devices_to_test() {
  const char* given = std::getenv("SLUICE_TEST_DEVICE");
  return given != nullptr ? given : ggml::kCpuDeviceName;
}

#define SLUICE_ON_DEVICE(Suite) \
  INSTANTIATE_TEST_SUITE_P(Ggml, Suite, testing::Values(::sluice::test::devices_to_test()))

}  // namespace sluice::test
