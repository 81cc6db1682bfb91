// Samples rows of logits that are on a device.
#pragma once

#include <span>
#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/kernels/sampling.h"
#include "base/thread_pool.h"
#include "executor/sampler.h"

namespace sluice::cuda {

// Rows of f32 on a device.
struct DeviceLogits {
  Address address = 0;
  size_t stride = 0;
  int rows = 0;
  int width = 0;

  // Throws std::out_of_range.
  Address row(int index) const;
};

// What the kernel is sent for some rows.
struct SampleBatch {
  // False, and no change, for a row that the kernel cannot do. The host's Sampler then gets its logits.
  bool add(const SampleRow& row, const DeviceLogits& logits);
  void clear();

  std::vector<SampleTask> tasks;
  std::vector<LogitEdit> edits;
  std::vector<uint32_t> masks;
};

class DeviceSampler {
 public:
  explicit DeviceSampler(std::shared_ptr<ThreadPool> pool);

  // Waits for the results. The logits are left as they were.
  StepOutput sample(const Stream& stream, const DeviceLogits& logits, std::span<const SampleRow> rows);

 private:
  std::span<const SampleResult> run_batch(const Stream& stream, int vocab_size);

  std::shared_ptr<ThreadPool> pool_;
  std::vector<Sampler> host_samplers_;  // one for each compute thread
  SampleBatch batch_;
  Staging staging_;
};

}  // namespace sluice::cuda
