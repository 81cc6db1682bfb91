// A LoRA adapter's weights, in f32, on each of a backend's devices.
#pragma once

#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/kernels/step.h"
#include "executor/step_input.h"
#include "graph/matrix.h"

namespace sluice::cuda {

class DeviceAdapter final : public Adapter {
 public:
  DeviceAdapter(const std::vector<LowRank>& sites, const std::vector<DevicePtr>& devices);

  int sites() const { return sites_; }
  const LoraWeights* weights(int device) const { return pointer<LoraWeights>(memory_.at(device).address()); }

 private:
  int sites_;
  std::vector<DeviceBuffer> memory_;  // a LoraWeights for each site, and then what they point to
};

}  // namespace sluice::cuda
