#include "backends/ggml/step.h"

#include <algorithm>
#include <utility>

namespace sluice::ggml {

ggml_tensor* StepBuilder::input(const InputKey& key, ggml_type type, std::array<int64_t, 4> extents,
                                Fill fill) {
  const int place = model.placement.of_node[node];
  ggml_tensor*& tensor = inputs_[{place, key}];
  if (tensor == nullptr) {
    tensor = ggml_new_tensor_4d(context, type, extents[0], extents[1], extents[2], extents[3]);
    ggml_set_input(tensor);
    step_.inputs.push_back({tensor, place, std::move(fill)});
  }
  return tensor;
}

ggml_tensor* StepBuilder::indices(const InputKey& key, int64_t count,
                                  std::function<void(const MicroBatch&, std::vector<int32_t>&)> list) {
  return input(key, GGML_TYPE_I32, {count, 1, 1, 1},
               [count, list = std::move(list), numbers = std::vector<int32_t>()](
                   const StepInput&, const MicroBatch& micro_batch, void* out) mutable {
                 numbers.clear();
                 list(micro_batch, numbers);
                 if (std::ssize(numbers) != count)
                   throw std::logic_error("a micro-batch does not fit its graph");
                 std::ranges::copy(numbers, static_cast<int32_t*>(out));
               });
}

ggml_tensor* StepBuilder::floats(int slot, const std::vector<float>& values) {
  return model.weights.floats({node, slot}, [&] { return values; });
}

ggml_tensor* StepBuilder::reshape(ggml_tensor* x, int64_t a, int64_t b, int64_t c, int64_t d) const {
  // A needless node between two others would keep a device from fusing them.
  return std::ranges::equal(x->ne, std::array{a, b, c, d}) ? x : ggml_reshape_4d(context, x, a, b, c, d);
}

ggml_tensor* StepBuilder::rows_of(ggml_tensor* x, int64_t first, int64_t count) const {
  if (count == x->ne[1]) return x;
  return ggml_cont(context, ggml_view_2d(context, x, x->ne[0], count, x->nb[1], first * x->nb[1]));
}

ggml_tensor* StepBuilder::columns_of(ggml_tensor* x, int64_t first, int64_t count) const {
  if (count == x->ne[0]) return x;
  return ggml_cont(context, ggml_view_2d(context, x, count, x->ne[1], x->nb[1], first * x->nb[0]));
}

ggml_tensor* StepBuilder::by_bucket(const std::function<ggml_tensor*(int, const Bucket&)>& lower) const {
  ggml_tensor* all = nullptr;
  for (int index = 0; index < std::ssize(shape().buckets); ++index) {
    ggml_tensor* rows = lower(index, shape().buckets[index]);
    all = all == nullptr ? rows : ggml_concat(context, all, rows, 1);
    add(all);
  }
  return all;
}

ggml_tensor* StepBuilder::sum_slices(ggml_tensor* x) const {
  if (x->ne[1] == 1) return reshape(x, x->ne[0], x->ne[2]);
  // The views come first, so that the additions are neighbours, which devices fuse.
  std::vector<ggml_tensor*> slices;
  for (int64_t slice = 0; slice < x->ne[1]; ++slice)
    add(slices.emplace_back(ggml_view_2d(context, x, x->ne[0], x->ne[2], x->nb[2], slice * x->nb[1])));
  ggml_tensor* sum = slices.front();
  for (ggml_tensor* slice : std::span(slices).subspan(1)) sum = ggml_add(context, sum, slice);
  return sum;
}

}  // namespace sluice::ggml
