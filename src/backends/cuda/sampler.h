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

  // Returns once the kernel is launched and the host has sampled the rows that the kernel cannot. The logits
  // are left as they were.
  void start(const Stream& stream, const DeviceLogits& logits, std::span<const SampleRow> rows);
  // Waits for the results of the last `start`.
  StepOutput finish();

  // Whether the kernel took all rows of the last `start`. Then `results` has a SampleResult for each.
  bool is_all_on_device() const { return on_device_.size() == output_.size(); }
  int device_rows() const { return static_cast<int>(on_device_.size()); }
  Address results() const { return staging_.address() + results_offset_; }

 private:
  void launch(const Stream& stream, int vocab_size);

  std::shared_ptr<ThreadPool> pool_;
  std::vector<Sampler> host_samplers_;  // one for each compute thread
  SampleBatch batch_;
  std::vector<size_t> on_device_;  // the row of each task
  StepOutput output_;
  Staging staging_;
  size_t results_offset_ = 0;
};

}  // namespace sluice::cuda
