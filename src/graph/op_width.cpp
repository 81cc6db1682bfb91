#include "graph/op_width.h"

#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>

namespace sluice {
namespace {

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

  int operator()(const op::GroupedLinear& op) {
    begin("grouped_linear", 1);
    const int groups = static_cast<int>(op.groups.size());
    multiple("input width", width(0), groups);
    const int rows = op.groups.front().weight->rows();
    for (const Projection& group : op.groups)
      equal("output width", projected(group, width(0) / groups), rows);
    return groups * rows;
  }

  int operator()(const op::Concat& op) {
    begin("concat", 1, INT_MAX);
    int64_t total = 0;
    for (const Value& input : inputs_) {
      multiple("input width", input.width, op.groups);
      total += input.width;
    }
    within("width", total, 1, INT_MAX);
    return static_cast<int>(total);
  }

  int operator()(const op::Affine& op) {
    begin("affine", 1);
    empty_or("weight length", op.weight, width(0));
    empty_or("bias length", op.bias, width(0));
    return width(0);
  }

  int operator()(const op::PositionScale& op) {
    begin("position_scale", 1);
    within("period", op.period, 1, INT_MAX);
    within("offset", op.offset, 0, op.period);
    return width(0);
  }

  int operator()(const op::Sum& op) {
    begin("sum", 1);
    multiple("input width", width(0), op.outer);
    multiple("run length", width(0) / op.outer, op.count);
    return width(0) / op.count;
  }

  int operator()(const op::MixStreams& op) {
    begin("mix_streams", 2);
    multiple("weight count", width(0), op.streams);
    multiple("input width", width(1), op.streams);
    return width(0) / op.streams * (width(1) / op.streams);
  }

  int operator()(const op::Sinkhorn& op) {
    begin("sinkhorn", 1);
    within("size", op.size, 1, width(0));
    equal("input width", width(0), int64_t{op.size} * op.size);
    within("iteration count", op.iterations, 1, INT_MAX);
    return width(0);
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
    within("first column", op.first, 0, op.head_dim - 2 * pairs);
    if (!op.interleaved) within("pair distance", op.pair_distance, pairs, op.head_dim - op.first - pairs);
    return width(0);
  }

  int operator()(const op::Activate&) {
    begin("activate", 1);
    return width(0);
  }

  int operator()(const op::Glu&) {
    begin("glu", 2);
    multiple("up width", width(1), width(0));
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
    begin("kv_write", 1, 2);
    const KvCache& shape = cache(op.cache);
    const bool has_values = shape.values == KvCache::Values::kSeparate;
    equal("input count", std::ssize(inputs_), has_values ? 2 : 1);
    equal("key width", width(0), int64_t{shape.heads} * shape.head_dim);
    if (has_values) equal("value width", width(1), int64_t{shape.heads} * shape.value_dim);
    return 0;
  }

  int operator()(const op::Attention& op) {
    begin("attention", 1);
    equal("compression ratio", cache(op.cache).compress_ratio, 1);
    return attended(op);
  }

  int operator()(const op::Indexer& op) {
    begin("indexer", 1, 2);
    const KvCache& shape = cache(op.cache);
    equal("cache's head count", shape.heads, 1);
    equal("cache's value size", shape.value_dim, 0);
    equal("cache's window", shape.window, 0);
    multiple("query width", width(0), shape.head_dim);
    if (inputs_.size() == 2) equal("weight count", width(1), width(0) / shape.head_dim);
    within("top_k", op.top_k, 1, INT_MAX / 4);
    within("first entry", op.first_entry, 0, INT_MAX / 4);
    return op.top_k;
  }

  int operator()(const op::SparseAttention& op) {
    begin("sparse_attention", 1, 2);
    const KvCache& shape = cache(op.attention.cache);
    equal("cache's window", shape.window, 0);
    within("block size", op.block_size, 1, INT_MAX);
    if (op.window_cache) {
      const KvCache& local = cache(*op.window_cache);
      equal("window cache's head count", local.heads, shape.heads);
      equal("window cache's head size", local.head_dim, shape.head_dim);
      equal("window cache's value size", local.value_dim, shape.value_dim);
      equal("window cache's kind of values", static_cast<int>(local.values), static_cast<int>(shape.values));
      within("window cache's window", local.chunked ? 0 : local.window, 1, INT_MAX);
    } else {
      // Otherwise the first rows would have nothing to attend to.
      equal("compression ratio", shape.compress_ratio, 1);
    }
    return attended(op.attention);
  }

  int operator()(const op::CausalConv& op) {
    begin("causal_conv", 1);
    within("tap count", op.taps, 2, op::CausalConv::kMaxTaps);
    equal("weight length", std::ssize(op.weight), int64_t{width(0)} * op.taps);
    empty_or("bias length", op.bias, width(0));
    within("dilation", op.dilation, 1, INT_MAX / op.taps);
    return width(0);
  }

  int operator()(const op::Compress& op) {
    begin("compress", op.position_bias.empty() ? 1 : 2);
    within("ratio", op.ratio, 1, INT_MAX / 2);
    for (const Value& input : inputs_)
      equal("input width", input.width, int64_t{op.overlap ? 2 : 1} * op.width);
    if (op.overlap || !op.position_bias.empty())
      equal("position bias length", std::ssize(op.position_bias), int64_t{op.ratio} * width(0));
    return op.width;
  }

  int operator()(const op::NgramEmbed& op) {
    begin("ngram_embed", 0);
    within("n-gram size", std::ssize(op.multipliers), 2, INT_MAX);
    within("count of heads for each n-gram size", op.heads_per_ngram, 1, INT_MAX);
    within("shard count", std::ssize(op.shards), 1, INT_MAX);
    const int64_t heads = (std::ssize(op.multipliers) - 1) * op.heads_per_ngram;
    equal("count of head sizes", std::ssize(op.head_sizes), heads);
    equal("count of head offsets", std::ssize(op.head_offsets), heads);
    int64_t rows = 0;
    for (const MatrixPtr& shard : op.shards) {
      equal("shard width", shard->columns(), op.shards.front()->columns());
      rows += shard->rows();
    }
    for (int head = 0; head < heads; ++head) {
      within("head size", op.head_sizes[head], 1, rows);
      within("head offset", op.head_offsets[head], 0, rows - op.head_sizes[head]);
    }
    return static_cast<int>(heads * op.shards.front()->columns());
  }

  int operator()(const op::SelectiveScan& op) {
    begin("selective_scan", 2);
    multiple("head count", op.heads, op.groups);
    equal("xbc width", width(0), int64_t{op.heads} * op.head_dim + int64_t{2} * op.groups * op.state_dim);
    equal("dt width", width(1), op.heads);
    equal("decay rate count", std::ssize(op.decay_rate), op.heads);
    equal("dt_bias length", std::ssize(op.dt_bias), op.heads);
    equal("skip weight count", std::ssize(op.skip), op.heads);
    return op.heads * op.head_dim;
  }

  int operator()(const op::GatedDelta& op) {
    begin("gated_delta", 3);
    multiple("value head count", op.value_heads, op.key_heads);
    equal("qkv width", width(0), 2 * op.key_heads * op.key_dim + op.value_heads * op.value_dim);
    const int decays = op.value_heads * (op.channel_decay ? op.key_dim : 1);
    equal("a width", width(1), decays);
    equal("b width", width(2), op.value_heads);
    equal("decay rate count", std::ssize(op.decay_rate), op.value_heads);
    equal("dt_bias length", std::ssize(op.dt_bias), decays);
    return op.value_heads * op.value_dim;
  }

  int operator()(const op::TopKRouter& op) {
    begin("top_k_router", 1, 2);
    multiple("expert count", width(0), op.groups);
    within("count of chosen groups", op.top_groups, 1, op.groups);
    within("top_k", op.top_k, 1, width(0) / op.groups * op.top_groups);
    if (inputs_.size() == 2) equal("count of given experts", width(1), op.top_k);
    empty_or("correction bias length", op.correction_bias, width(0));
    empty_or("expert scale count", op.expert_scales, width(0));
    return 2 * op.top_k;
  }

  int operator()(const op::Experts& op) {
    begin("experts", 2);
    const int64_t total = op.total_experts != 0 ? op.total_experts : std::ssize(op.experts);
    within("chosen expert count", width(1) / 2, 1, op.total_experts != 0 ? INT_MAX : total);
    within("first expert", op.first_expert, 0, total - 1);
    within("expert count", std::ssize(op.experts), 1, total - op.first_expert);
    const int inner = op.experts.front().up.weight->rows();
    const int gate_width = op.experts.front().gate.weight ? inner : 0;
    for (const auto& expert : op.experts) {
      equal("gate output width", expert.gate.weight ? projected(expert.gate, width(0)) : 0, gate_width);
      if (op.weight_on_input)
        equal("bias length",
              std::ssize(expert.gate.bias) + std::ssize(expert.up.bias) + std::ssize(expert.down.bias), 0);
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

  int operator()(const op::PreviousRow&) {
    begin("previous_row", 1);
    return width(0);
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

  int operator()(const op::MaskedAttention& op) {
    const int result = (*this)(op.attention);
    const KvCache& shape = cache(op.attention.cache);
    within("radius", op.radius, 0, INT_MAX / 2);
    const int heads = width(0) / shape.head_dim;
    if (!op.position_bias.empty())
      equal("position bias length", std::ssize(op.position_bias),
            (std::ssize(op.position_bias) / heads | 1) * heads);
    return result;
  }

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

  void begin(const char* name, int least_inputs, int most_inputs) {
    name_ = name;
    within("input count", std::ssize(inputs_), least_inputs, most_inputs);
  }

  int width(int input) const { return inputs_[input].width; }

  const KvCache& cache(int number) const {
    within("cache number", number, 0, std::ssize(caches_) - 1);
    return caches_[number];
  }

  int attended(const op::Attention& op) const {
    const KvCache& shape = cache(op.cache);
    multiple("query width", width(0), shape.heads * shape.head_dim);
    within("cache's value size", shape.value_dim, 1, INT_MAX);
    empty_or("sink count", op.sinks, width(0) / shape.head_dim);
    return width(0) / shape.head_dim * shape.value_dim;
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

int op_width(const Op& op, const std::vector<Value>& inputs, const std::vector<KvCache>& caches) {
  return std::visit(WidthRule(inputs, caches), op);
}

}  // namespace sluice
