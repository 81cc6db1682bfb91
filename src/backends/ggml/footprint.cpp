// What a model will take of each device, learnt from its largest steps before any memory is taken.
#include <algorithm>
#include <set>

#include "backends/ggml/lowering.h"
#include "backends/ggml/ops/ops.h"
#include "graph/op_info.h"

namespace sluice::ggml {
namespace {

// ggml plans memory for the tensors that have no address, so each of these gets one that is never used.
size_t pretend_allocated(ggml_context* context) {
  static std::byte nowhere;
  size_t bytes = 0;
  for (ggml_tensor* tensor = ggml_get_first_tensor(context); tensor != nullptr;
       tensor = ggml_get_next_tensor(context, tensor)) {
    tensor->data = &nowhere;
    bytes += ggml_nbytes(tensor);
  }
  return bytes;
}

// As if the device ran every layer, which takes little more than running some.
size_t step_bytes(const Device& device, const Step& step) {
  const Owned<ggml_gallocr> allocator(ggml_gallocr_new(ggml_backend_dev_buffer_type(device.handle)));
  size_t bytes = 0;
  ggml_gallocr_reserve_n_size(allocator.get(), step.graph, nullptr, nullptr, &bytes);
  return bytes;
}

void add_attention_notes(const Model& model, std::vector<std::string>& notes) {
  std::set<std::string> found;
  for (int index = 0; index < std::ssize(model.graph.nodes()); ++index) {
    const auto* op = std::get_if<op::Attention>(&model.graph.nodes()[index].op);
    if (op == nullptr) continue;
    const std::string heads = "heads of size " + std::to_string(model.graph.caches()[op->cache].head_dim);
    if (model.options.precision.fp8_cache) {
      found.insert("the KV cache holds " + heads + " as " +
                   ggml_type_name(model.cache.kv(op->cache).keys->type));
    }
    if (!model.options.precision.float32 && !has_flash_attention(model, index)) {
      found.insert(model.placement.devices[model.placement.of_node[index]].info.name +
                   " has no flash attention for " + heads + ", so long contexts will be slow");
    }
  }
  notes.insert(notes.end(), found.begin(), found.end());
}

}  // namespace

Footprint footprint(const Graph& graph, const Limits& limits, const Options& options) {
  Limits without_pools = limits;
  without_pools.blocks.clear();
  without_pools.state_slots = 0;
  Model model(graph, without_pools, options);
  const Placement& placement = model.placement;
  Footprint result{model.cache.layout(), std::vector<DeviceUsage>(placement.devices.size())};

  const Owned<ggml_context> context = new_context(most_tensors(graph));
  for (const Shape& shape : largest_shapes(limits, micro_batch_limits(model))) {
    const Step step = lower(model, shape, context.get());
    require_support(model, step);
    for (int device = 0; device < std::ssize(result.usage); ++device) {
      result.usage[device].weight_bytes = pretend_allocated(model.weights.context(device));
      pretend_allocated(model.cache.context(device));
    }
    for (size_t device = 0; device < result.usage.size(); ++device) {
      size_t& most = result.usage[device].working_bytes;
      most = std::max(most, step_bytes(placement.devices[device], step));
    }
  }

  for (int device = 0; device < std::ssize(result.usage); ++device)
    result.usage[device].cache_fraction = model.cache.largest_fraction(device);
  for (size_t index = 0; index < graph.nodes().size(); ++index) {
    // A convolution belongs to the recurrent layer that follows it.
    const OpInfo about = info(graph.nodes()[index].op);
    if (about.writes_state() && about.state != OpInfo::State::kConv)
      ++result.usage[placement.of_node[index]].stateful_layers;
  }
  result.notes = model.weights.notes();
  add_attention_notes(model, result.notes);
  return result;
}

}  // namespace sluice::ggml
