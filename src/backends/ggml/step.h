// The ggml graph for one Shape, and the means by which each op adds its part.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "backends/ggml/cache_store.h"
#include "backends/ggml/micro_batches.h"
#include "backends/ggml/weights.h"

namespace sluice::ggml {

// What outlasts the steps.
struct Model {
  Model(const Graph& source, const Limits& limits, const Options& chosen)
      : graph(source),
        options(chosen),
        placement(graph, options.devices),
        weights(graph, placement, options),
        cache(graph, placement, limits, options.precision.fp8_cache) {}

  const Graph graph;
  const Options options;
  const Placement placement;
  Weights weights;
  CacheStore cache;
};

// Writes an input's contents for a micro-batch.
using Fill = std::function<void(const StepInput&, const MicroBatch&, void* out)>;

struct Step {
  struct Input {
    ggml_tensor* tensor;
    int device;
    Fill fill;
  };
  // What one of sluice's nodes became: the ggml nodes up to `end`.
  struct Part {
    int node;
    int end;
  };

  Shape shape;
  ggml_cgraph* graph = nullptr;
  std::vector<Part> parts;
  std::vector<Input> inputs;
  ggml_tensor* logits = nullptr;                             // null if none are wanted
  std::map<std::string, ggml_tensor*, std::less<>> outputs;  // the named ones; empty likewise
};

// In ggml's order of dimensions a value is [width, rows].
class StepBuilder {
 public:
  // An input's kind, and numbers that tell it from others of that kind.
  struct InputKey {
    std::string_view kind;
    int first = 0;
    int second = 0;
    int third = 0;

    auto operator<=>(const InputKey&) const = default;
  };

  StepBuilder(Model& lowered, ggml_context* owner, Step& step)
      : model(lowered), context(owner), step_(step) {}

  const Shape& shape() const { return step_.shape; }
  const Device& device() const { return model.placement.devices[model.placement.of_node[node]]; }

  // Data from the host. The nodes of one device share one with the same key.
  ggml_tensor* input(const InputKey& key, ggml_type type, std::array<int64_t, 4> extents, Fill fill);
  // A vector of `count` numbers, which `list` appends.
  ggml_tensor* indices(const InputKey& key, int64_t count,
                       std::function<void(const MicroBatch&, std::vector<int32_t>&)> list);
  // One of the present node's constant vectors.
  ggml_tensor* floats(int slot, const std::vector<float>& values);
  // Has it computed, after all that was added before, though nothing may use its result.
  void add(ggml_tensor* tensor) const { ggml_build_forward_expand(step_.graph, tensor); }

  ggml_tensor* reshape(ggml_tensor* x, int64_t a, int64_t b, int64_t c = 1, int64_t d = 1) const;
  // Both are contiguous copies, unless they are all of `x`.
  ggml_tensor* rows_of(ggml_tensor* x, int64_t first, int64_t count) const;
  ggml_tensor* columns_of(ggml_tensor* x, int64_t first, int64_t count) const;
  // Calls `lower` for each bucket, and joins the rows that it returns.
  ggml_tensor* by_bucket(const std::function<ggml_tensor*(int index, const Bucket&)>& lower) const;
  // The sum of the slices of [width, slices, rows].
  ggml_tensor* sum_slices(ggml_tensor* x) const;

  Model& model;
  ggml_context* const context;
  int node = 0;  // the one being lowered

 private:
  Step& step_;
  std::map<std::pair<int, InputKey>, ggml_tensor*> inputs_;
};

}  // namespace sluice::ggml
