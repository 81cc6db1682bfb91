#include "graph/graph.h"

#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>
#include <utility>
#include "graph/output_names.h"

namespace sluice {
namespace {

// Checks an op against its inputs, and gives the width of its result.
class WidthRule {
 public:
  WidthRule(const std::vector<Value>& inputs, const std::vector<KvCache>& caches)
      : inputs_(inputs), caches_(caches) {}

  int operator()(const op::Embed& op) {
    begin("embed", 0);
    return op.table->columns();
  }

  int operator()(const op::Linear& op) {
    begin("linear", 1);
    return projected(op.projection, width(0));
  }

  int operator()(const op::Columns& op) {
    begin("columns", 1);
    for (const int index : op.indices) within("column", index, 0, width(0) - 1);
    return static_cast<int>(op.indices.size());
  }

  int operator()(const op::Norm& op) {
    begin("norm", 1);
    multiple("input width", width(0), op.width);
    empty_or("weight length", op.weight, op.width);
    empty_or("bias length", op.bias, op.width);
    return width(0);
  }

  int operator()(const op::RopeCosSin& op) {
    begin("rope_cos_sin", 0);
    return static_cast<int>(2 * op.frequencies.size());
  }

  int operator()(const op::Rope& op) {
    begin("rope", 2);
    multiple("input width", width(0), op.head_dim);
    const int pairs = width(1) / 2;
    within("pair distance", op.pair_distance, pairs, op.head_dim - pairs);
    return width(0);
  }

  int operator()(const op::Activate&) {
    begin("activate", 1);
    return width(0);
  }

  int operator()(const op::Glu&) {
    begin("glu", 2);
    if (width(0) != 1) equal("gate width", width(0), width(1));
    return width(1);
  }

  int operator()(const op::Add&) {
    begin("add", 2);
    equal("second width", width(1), width(0));
    return width(0);
  }

  int operator()(const op::AllReduce&) {
    begin("all_reduce", 1);
    return width(0);
  }

  int operator()(const op::Scale&) {
    begin("scale", 1);
    return width(0);
  }

  int operator()(const op::KvWrite& op) {
    begin("kv_write", 2);
    equal("key width", width(0), kv_width(op.cache));
    equal("value width", width(1), kv_width(op.cache));
    return 0;
  }

  int operator()(const op::Attention& op) {
    begin("attention", 1);
    multiple("query width", width(0), kv_width(op.cache));
    empty_or("sink count", op.sinks, width(0) / caches_[op.cache].head_dim);
    return width(0);
  }

  int operator()(const op::CausalConv& op) {
    begin("causal_conv", 1);
    within("tap count", op.taps, 2, op::CausalConv::kMaxTaps);
    equal("weight length", std::ssize(op.weight), int64_t{width(0)} * op.taps);
    return width(0);
  }

  int operator()(const op::GatedDelta& op) {
    begin("gated_delta", 3);
    multiple("value head count", op.value_heads, op.key_heads);
    equal("qkv width", width(0), 2 * op.key_heads * op.key_dim + op.value_heads * op.value_dim);
    equal("a width", width(1), op.value_heads);
    equal("b width", width(2), op.value_heads);
    equal("decay rate count", std::ssize(op.decay_rate), op.value_heads);
    equal("dt_bias length", std::ssize(op.dt_bias), op.value_heads);
    return op.value_heads * op.value_dim;
  }

  int operator()(const op::TopKRouter& op) {
    begin("top_k_router", 1);
    within("top_k", op.top_k, 1, width(0));
    empty_or("expert scale count", op.expert_scales, width(0));
    return 2 * op.top_k;
  }

  int operator()(const op::Experts& op) {
    begin("experts", 2);
    within("chosen expert count", width(1) / 2, 1, std::ssize(op.experts));
    const int inner = op.experts.front().gate.weight->rows();
    for (const auto& expert : op.experts) {
      equal("gate output width", projected(expert.gate, width(0)), inner);
      equal("up output width", projected(expert.up, width(0)), inner);
      equal("down output width", projected(expert.down, inner), width(0));
    }
    return width(0);
  }

  int operator()(const op::Clamp&) {
    begin("clamp", 1);
    return width(0);
  }

  int operator()(const op::InputEmbeds& op) {
    begin("input_embeds", 0);
    within("first column", op.first, 0, INT_MAX);
    within("width", op.width, 1, INT_MAX - op.first);
    return op.width;
  }

  int operator()(const op::MergeEmbeddings&) {
    begin("merge_embeddings", 1);
    return width(0);
  }

  int operator()(const op::MRope& op) {
    begin("mrope", 0);
    equal("axis count", std::ssize(op.axes), std::ssize(op.angles.frequencies));
    return (*this)(op.angles);
  }

  int operator()(const op::MaskedAttention& op) { return (*this)(op.attention); }

  int operator()(const op::Lora& op) {
    begin("lora", 2);
    within("site", op.site, 0, INT_MAX);
    return width(0);
  }

 private:
  void begin(const char* name, int input_count) {
    name_ = name;
    equal("input count", std::ssize(inputs_), input_count);
  }

  int width(int input) const { return inputs_[input].width; }

  int kv_width(int cache) const {
    within("cache number", cache, 0, std::ssize(caches_) - 1);
    return caches_[cache].heads * caches_[cache].head_dim;
  }

  int projected(const Projection& projection, int input_width) const {
    equal("input width", input_width, projection.weight->columns());
    empty_or("bias length", projection.bias, projection.weight->rows());
    return projection.weight->rows();
  }

  [[noreturn]] void refuse(const char* what, const std::string& needed, int64_t got) const {
    throw std::invalid_argument(name_ + ": the " + what + " must be " + needed + ", not " +
                                std::to_string(got));
  }

  void equal(const char* what, int64_t got, int64_t needed) const {
    if (got != needed) refuse(what, std::to_string(needed), got);
  }

  void within(const char* what, int64_t got, int64_t low, int64_t high) const {
    if (got < low || got > high)
      refuse(what, "from " + std::to_string(low) + " to " + std::to_string(high), got);
  }

  void multiple(const char* what, int got, int unit) const {
    if (unit <= 0 || got <= 0 || got % unit != 0) refuse(what, "a multiple of " + std::to_string(unit), got);
  }

  void empty_or(const char* what, const std::vector<float>& values, int length) const {
    if (!values.empty()) equal(what, std::ssize(values), length);
  }

  const std::vector<Value>& inputs_;
  const std::vector<KvCache>& caches_;
  std::string name_;
};

}  // namespace

Value Graph::add(Op op, std::vector<Value> inputs) {
  const auto is_known = [&](const Value& value) {
    return value.node >= encoder_nodes_ && value.node < std::ssize(nodes_);
  };
  if (!std::ranges::all_of(inputs, is_known))
    throw std::invalid_argument("an input is no value of this graph");
  const int width = std::visit(WidthRule(inputs, caches_), op);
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

int Graph::add_cache(const KvCache& cache) {
  if (cache.heads <= 0 || cache.head_dim <= 0 || cache.window < 0) {
    throw std::invalid_argument("a KV cache cannot have " + std::to_string(cache.heads) + " heads of size " +
                                std::to_string(cache.head_dim) + " and a window of " +
                                std::to_string(cache.window));
  }
  caches_.push_back(cache);
  return static_cast<int>(caches_.size()) - 1;
}

}  // namespace sluice
