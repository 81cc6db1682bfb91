// A graph lowered to kernel launches. It holds offsets and no addresses, so making one touches no device.
#pragma once

#include <array>
#include <climits>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/kernel_call.h"
#include "backends/cuda/placement.h"
#include "backends/cuda/step_lists.h"
#include "backends/cuda/weights.h"

namespace sluice::cuda {

// Activations or scratch memory. Buffers whose stages do not overlap may share bytes.
struct Buffer {
  int device = 0;
  RowSpace space = kTokenRows;
  int stride = 0;
  size_t bytes = 0;
  int first_stage = INT_MAX;
  int last_stage = -1;
  size_t offset = 0;
  std::optional<int> shared_offset;  // it lives in one row-wise stage's shared memory instead
};

// A value's columns of a buffer.
struct View {
  Buffer* buffer = nullptr;
  int offset = 0;  // bytes into each row
  Dtype dtype = Dtype::kF32;
};

// Where one device's memory is.
struct Addresses {
  Address weights = 0;
  Address activations = 0;
  Address lists = 0;
  std::vector<Address> pools;  // of each KV cache group, and then of the state slots
};

// The sizes that grids must cover. Kernels read the true ones from the step's lists.
struct StepBounds {
  std::array<int, kRowSpaces> rows{};
  int sequences = 0;
  bool is_exact = false;  // the launches are for this step alone, and not for a graph
};

// What a stage makes its launches with.
struct Launch {
  Rows rows_of(const View& view) const {
    if (view.buffer == nullptr || view.buffer->shared_offset) return {nullptr, 0, view.dtype};
    return {pointer<char>(memory.activations + view.buffer->offset + view.offset), view.buffer->stride,
            view.dtype};
  }
  template <typename Item>
  Item* scratch(const View& view) const {
    return reinterpret_cast<Item*>(rows_of(view).data);
  }
  template <typename Item = float>
  Item* constant(Constant offset) const {
    return offset ? pointer<Item>(memory.weights + *offset) : nullptr;
  }
  template <typename Item>
  StepList<Item> list(ListId id) const {
    return {pointer<ListHeader>(memory.lists + id * sizeof(ListHeader))};
  }

  const Addresses& memory;
  const StepLists& lists;
  const StepBounds& bounds;
  int rows;  // of the stage's space; never 0
  const std::function<void(const KernelCall&)>& run;
};

struct Stage {
  int device = 0;
  RowSpace space = kTokenRows;
  // Without it, the stage copies `source`, which is on another device, to `target`.
  std::function<void(const Launch&)> launch;
  const Buffer* source = nullptr;
  const Buffer* target = nullptr;
};

struct DeviceProgram {
  Weights weights;
  StepLists lists;
  std::array<RowNeeds, kRowSpaces> row_needs;
  size_t activation_bytes = 0;
};

struct Program {
  // Throws Unsupported. It reads no weight, and ignores the pools' sizes in `limits`.
  Program(const Graph& graph, const Limits& limits, const Precision& precision,
          std::span<const DeviceInfo> targets);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  struct Output {
    View view;  // f32, in the logit rows
    int width = 0;
  };

  std::vector<int> node_devices;
  CachePlan cache;
  std::array<int, kRowSpaces> max_rows;
  std::vector<DeviceProgram> devices;
  std::deque<Buffer> buffers;
  std::vector<Stage> stages;  // each starts when the one before has ended, on whichever device
  std::map<std::string, Output, std::less<>> outputs;
};

}  // namespace sluice::cuda
