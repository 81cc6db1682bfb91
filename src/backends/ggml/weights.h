// The weights on the devices. Lowering asks for what it needs; that only declares the tensors, and `upload`
// then fills them all.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "backends/ggml/formats.h"
#include "backends/ggml/placement.h"

namespace sluice::ggml {

// One projection, or the same one of every expert. The last two may be null.
struct Stack {
  ggml_tensor* matrices = nullptr;    // [inputs, outputs, count], in ggml's order
  ggml_tensor* row_scales = nullptr;  // [outputs, count]
  ggml_tensor* biases = nullptr;      // [outputs, count]
};

class Weights {
 public:
  // A node's number, and a number of the caller's choice.
  using Key = std::pair<int, int>;

  Weights(const Graph& graph, const Placement& placement, const Options& options);

  // Takes the first format that the node's device can multiply by.
  const Stack& stack(Key key, const std::function<std::vector<const Projection*>()>& parts);
  // Vectors of f32 and i32.
  ggml_tensor* floats(Key key, const std::function<std::vector<float>()>& values);
  ggml_tensor* indices(Key key, const std::vector<int>& values);

  ggml_context* context(int device) const { return contexts_[device].get(); }
  std::vector<std::string> notes() const;

  void upload();

 private:
  struct Entry {
    Stack stack;
    Format format;
    std::vector<MatrixPtr> sources;
    std::vector<float> row_scales;
  };

  MatrixPtr prepared(int node, MatrixPtr source) const;
  template <typename T>
  ggml_tensor* constant(int node, ggml_type type, const std::vector<T>& values, int64_t columns);
  void upload_matrices();

  const Graph& graph_;
  const Placement& placement_;
  const Options& options_;
  std::vector<Owned<ggml_context>> contexts_;
  std::vector<Owned<ggml_backend_buffer>> buffers_;
  std::map<Key, Entry> stacks_;
  std::map<Key, ggml_tensor*> vectors_;
  std::vector<std::pair<ggml_tensor*, std::vector<std::byte>>> unwritten_;
};

}  // namespace sluice::ggml
