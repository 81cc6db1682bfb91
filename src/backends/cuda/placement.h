// Divides a model's layers, and so its cache, among devices.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "backends/cuda/devices.h"
#include "backends/cuda/kernel_call.h"
#include "backends/cuda/kernels/attention.h"
#include "executor/backend.h"

namespace sluice::cuda {

// Whether it runs in kernels/gated_delta.cu, whose state has a DeltaLayout.
bool is_chunked(const op::GatedDelta& delta, const Precision& precision);

// The device of each node. Each takes consecutive layers, in proportion to its memory. With
// `shares_table`, an embedding table that is tied to the lm_head is looked up on the lm_head's device.
std::vector<int> place_nodes(const Graph& graph, const Precision& precision, int max_context,
                             std::span<const DeviceInfo> devices, bool shares_table);

// For each node, how many of its last experts run on the CPU. They are `bytes` of each device's, if it has as
// many, and the same share of every layer, so that the CPU and the GPU both have work.
std::vector<int> choose_offloaded_experts(const Graph& graph, const Precision& precision,
                                          std::span<const int> node_devices, size_t bytes);

// The device that holds the caches which the graph's draft head uses. Throws Unsupported if there are
// several.
int place_draft_head(const Graph& graph, std::span<const int> node_devices);

// Every device holds its own layers' part of each block and of each state slot.
struct CachePlan {
  CachePlan(const Graph& graph, const Precision& precision, std::span<const int> node_devices, int devices);

  struct Layer {
    int group = 0;
    size_t offset = 0;  // in its device's part of a block
    KvLayer shape;      // without its address

    KvLayer at(std::span<const Address> pools) const {
      KvLayer layer = shape;
      layer.data = pointer<char>(pools[group] + offset);
      return layer;
    }
  };

  CacheLayout whole;
  std::vector<CacheLayout> parts;       // for each device, with the same groups
  std::vector<Layer> layers;            // by cache
  std::map<int, size_t> state_offsets;  // by node
};

}  // namespace sluice::cuda
