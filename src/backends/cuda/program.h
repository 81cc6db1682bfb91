// A graph lowered to kernel launches. It holds offsets and no addresses, so making one touches no device.
#pragma once

#include <array>
#include <climits>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/host_experts.h"
#include "backends/cuda/kernel_call.h"
#include "backends/cuda/placement.h"
#include "backends/cuda/step_lists.h"
#include "backends/cuda/weights.h"

namespace sluice::cuda {

class Communicator;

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
  bool on_host = false;              // it is pinned memory, which kernels reach over the bus
  bool is_output = false;            // it has the logit rows of all of a step's microbatches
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
  Address pinned = 0;

  Address of(const Buffer& buffer, int first_logit_row = 0) const {
    return (buffer.on_host ? pinned : activations) + buffer.offset +
           (buffer.is_output ? static_cast<size_t>(first_logit_row) * buffer.stride : 0);
  }
};

// The sizes that grids must cover. Kernels read the true ones from the step's lists.
struct StepBounds {
  std::array<int, kRowSpaces> rows{};
  int sequences = 0;
  bool is_exact = false;        // the launches are for this step alone, and not for a graph
  int first_logit_row = 0;      // of this microbatch, among the step's
  bool has_drafts = false;      // some StepSequence::draft_rows is not 0
  bool has_long_chunks = true;  // it may have one of more than kMaxShortChunk rows
};

// What a stage makes its launches with.
struct Launch {
  Rows rows_of(const View& view) const {
    if (view.buffer == nullptr || view.buffer->shared_offset) return {nullptr, 0, view.dtype};
    return {pointer<char>(memory.of(*view.buffer, bounds.first_logit_row) + view.offset), view.buffer->stride,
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
  // For collectives. They are null while the launches serve only to load their kernels.
  const Stream* stream = nullptr;
  const Communicator* communicator = nullptr;
};

struct Stage {
  enum class Kind {
    kLaunch,
    kTransfer,     // copies `source`, which is on another device, to `target`
    kMark,         // the next kHostExperts needs only the stages before this one
    kHostExperts,  // the CPU runs `host_layer` from `source` to `target`
  };

  int device = 0;
  RowSpace space = kTokenRows;
  Kind kind = Kind::kLaunch;
  std::function<void(const Launch&)> launch;
  const Buffer* source = nullptr;
  const Buffer* target = nullptr;
  int host_layer = 0;
};

struct DeviceProgram {
  Weights weights;
  StepLists lists;
  std::array<RowNeeds, kRowSpaces> row_needs;
  std::array<std::optional<ListId>, kRowSpaces> row_lists;
  size_t activation_bytes = 0;
  size_t pinned_bytes = 0;
};

// The part of a model that a Program's graph is.
struct ModelPart {
  int rank = 0;
  int ranks = 1;
  int vocab_size = 0;             // of the whole model, if there are several ranks
  std::vector<int> node_devices;  // empty for all on the first
  size_t offload_bytes = 0;       // of each device's experts
};

struct Program {
  // Throws Unsupported. It reads no weight, and ignores the pools' sizes in `limits`. With `drafts_for`, the
  // graph is that program's draft head, and its weights join that one's, so that a shared one is stored once.
  Program(const Graph& graph, const Limits& limits, const Precision& precision,
          std::span<const DeviceInfo> targets, ModelPart model_part = {}, Program* drafts_for = nullptr);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  struct Output {
    View view;  // f32, in the logit rows
    int width = 0;
  };

  ModelPart part;
  std::vector<int> offloaded_experts;  // by node
  // Values pass only from each device to the next, so a device can start a microbatch while later ones are
  // busy with the one before.
  bool is_pipelined;
  CachePlan cache;
  std::array<int, kRowSpaces> max_rows;
  int max_draft_rows = 0;
  std::vector<DeviceProgram> devices;
  std::deque<Buffer> buffers;
  std::vector<Stage> stages;  // each starts when the one before has ended, on whichever device
  HostExpertPlan host_experts;
  std::vector<Stage> accept_stages;  // the recurrent ops again, on the draft rows that they kept
  std::map<std::string, Output, std::less<>> outputs;  // only rank 0 has the whole of the main one
  std::shared_ptr<Program> draft_head;                 // may be null
};

}  // namespace sluice::cuda
