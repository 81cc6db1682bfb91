#include "graph/graph.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "graph/op_info.h"
#include "graph/op_width.h"
#include "graph/output_names.h"

namespace sluice {

Value Graph::add(Op op, std::vector<Value> inputs) {
  const auto is_known = [&](const Value& value) {
    return value.node >= encoder_nodes_ && value.node < std::ssize(nodes_);
  };
  if (!std::ranges::all_of(inputs, is_known))
    throw std::invalid_argument("an input is no value of this graph");
  const int width = op_width(op, inputs, caches_);
  nodes_.push_back({std::move(op), std::move(inputs), width});
  return {static_cast<int>(nodes_.size()) - 1, width};
}

void Graph::add_output(std::string_view name, Value value) {
  const std::string subject = "the output '" + std::string(name) + "' ";
  if (value.node < encoder_nodes_ || value.node >= std::ssize(nodes_) || nodes_[value.node].width == 0)
    throw std::invalid_argument(subject + "is no value of this graph");
  if (name == kMainOutput || !outputs_.emplace(name, Value{value.node, nodes_[value.node].width}).second)
    throw std::invalid_argument(subject + "exists already");
}

void Graph::end_encoder() {
  if (!outputs_.empty())
    throw std::invalid_argument("the output '" + outputs_.begin()->first +
                                "' is an encoder's, which has no logit rows");
  encoder_nodes_ = static_cast<int>(nodes_.size());
}

void Graph::set_draft_head(Graph head) {
  const auto has_state = [](const Node& node) { return info(node.op).has_state_slot(); };
  if (head.caches_.size() != caches_.size() || std::ranges::any_of(head.nodes_, has_state))
    throw std::invalid_argument("a draft head must have its target's KV caches, and no recurrent state");
  draft_head_ = std::make_shared<const Graph>(std::move(head));
}

int Graph::add_cache(const KvCache& cache) {
  if (cache.heads <= 0 || cache.head_dim <= 0 || cache.window < 0) {
    throw std::invalid_argument("a KV cache cannot have " + std::to_string(cache.heads) + " heads of size " +
                                std::to_string(cache.head_dim) + " and a window of " +
                                std::to_string(cache.window));
  }
  const bool has_values = cache.values != KvCache::Values::kNone;
  if (cache.value_dim < 0 || (cache.values == KvCache::Values::kInKeys && cache.value_dim > cache.head_dim) ||
      (!has_values && cache.value_dim != 0))
    throw std::invalid_argument("this KV cache cannot have values of size " +
                                std::to_string(cache.value_dim));
  if (cache.chunked && cache.window == 0) throw std::invalid_argument("chunked attention needs a chunk size");
  if (cache.compress_ratio < 1 || (cache.compress_ratio > 1 && cache.window != 0))
    throw std::invalid_argument("this KV cache cannot have a compression ratio of " +
                                std::to_string(cache.compress_ratio));
  caches_.push_back(cache);
  if (has_values && cache.value_dim == 0) caches_.back().value_dim = cache.head_dim;
  return static_cast<int>(caches_.size()) - 1;
}

}  // namespace sluice
