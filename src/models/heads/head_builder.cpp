#include "models/heads/head_builder.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "graph/output_names.h"

namespace sluice::models {
namespace {

// Copies nodes of one graph into another, and remembers where each went.
class NodeCopier {
 public:
  NodeCopier(const Graph& from, Graph& to) : from_(from), to_(to), values_(from.nodes().size()) {}

  Value& operator[](int node) { return values_[node]; }

  void copy(int node) { copy(node, from_.nodes()[node].op); }
  void copy(int node, Op op) {
    std::vector<Value> inputs = from_.nodes()[node].inputs;
    for (Value& input : inputs) input = values_[input.node];
    values_[node] = to_.add(std::move(op), std::move(inputs));
  }
  // Its first input takes its place.
  void bypass(int node) { values_[node] = values_[from_.nodes()[node].inputs.front().node]; }

 private:
  const Graph& from_;
  Graph& to_;
  std::vector<Value> values_;
};

Graph with_caches_of(const Graph& source) {
  Graph graph;
  for (const KvCache& cache : source.caches()) graph.add_cache(cache);
  return graph;
}

int node_count(const Graph& graph) { return static_cast<int>(graph.nodes().size()); }

}  // namespace

HeadBuilder::HeadBuilder(const Target& target, const Config& config, const Weights& weights)
    : Builder(config, weights, target.max_model_len), target(target) {
  graph = target.graph;
  is_multimodal = target.is_multimodal;
}

Value HeadBuilder::target_hidden_states() const {
  return target.graph.outputs().at(std::string(kHiddenStates));
}

Value HeadBuilder::target_embeddings() {
  const auto embeds = [](const Node& node) { return std::holds_alternative<op::Embed>(node.op); };
  return graph.add(std::ranges::find_if(target.graph.nodes(), embeds)->op);
}

// Adapters are for the target alone.
Value HeadBuilder::target_lm_head(Value x) {
  const Value input = target_hidden_states();
  if (x.width != input.width) config.refuse("hidden_size", "the model's, " + std::to_string(input.width));
  NodeCopier nodes(target.graph, graph);
  nodes[input.node] = x;
  for (int node = input.node + 1; node < node_count(target.graph); ++node)
    std::holds_alternative<op::Lora>(target.graph.nodes()[node].op) ? nodes.bypass(node) : nodes.copy(node);
  return nodes[node_count(target.graph) - 1];
}

Value HeadBuilder::previous(Value hidden_states) {
  return previous_ = graph.add(op::PreviousRow{}, {hidden_states});
}

void HeadBuilder::set_outputs(Value hidden_states, Value logits) {
  if (hidden_states.width != previous_.width || logits.width != target_vocab_size())
    throw std::invalid_argument("the head's hidden size or vocabulary is not the model's");
  hidden_states_ = hidden_states;
  logits_ = logits;
}

DraftHead HeadBuilder::finish(std::string name) const {
  DraftHead head{target_with_cache_writes(), std::move(name),
                 graph.caches().size() > target.graph.caches().size()};
  head.graph.set_draft_head(head_alone());
  return head;
}

// The nodes that these values and the head's KV cache depend on.
std::vector<bool> HeadBuilder::needed_by(std::initializer_list<Value> outputs, bool beyond_previous) const {
  std::vector<bool> needed(graph.nodes().size());
  for (const Value& output : outputs) needed[output.node] = true;
  for (int index = node_count(graph) - 1; index >= node_count(target.graph); --index) {
    const Node& node = graph.nodes()[index];
    if (std::holds_alternative<op::KvWrite>(node.op)) needed[index] = true;
    if (!needed[index] || (index == previous_.node && !beyond_previous)) continue;
    for (const Value& input : node.inputs) needed[input.node] = true;
  }
  return needed;
}

// The lm_head stays last, which is how backends know it.
Graph HeadBuilder::target_with_cache_writes() const {
  const Value read = graph.nodes()[previous_.node].inputs.front();
  const std::vector<bool> needed = needed_by({read}, true);
  const int lm_head = target_hidden_states().node + 1;
  Graph result = with_caches_of(graph);
  NodeCopier nodes(graph, result);
  for (int node = 0; node < lm_head; ++node) nodes.copy(node);
  for (int node = node_count(target.graph); node < node_count(graph); ++node) {
    if (needed[node]) nodes.copy(node);
  }
  for (int node = lm_head; node < node_count(target.graph); ++node) nodes.copy(node);
  for (const auto& [name, value] : target.graph.outputs()) result.add_output(name, nodes[value.node]);
  result.add_output(kDraftHiddenStates, nodes[read.node]);
  return result;
}

// Its input embeddings are the hidden states. The drafter lists the masked positions before them, in the way
// that an encoder's rows are given.
Graph HeadBuilder::head_alone() const {
  const std::vector<bool> needed = needed_by({hidden_states_, logits_}, false);
  Graph result = with_caches_of(graph);
  NodeCopier nodes(graph, result);
  for (int node = node_count(target.graph); node < node_count(graph); ++node) {
    if (!needed[node]) continue;
    const Op& op = graph.nodes()[node].op;
    const auto* attention = std::get_if<op::Attention>(&op);
    if (node == previous_.node) {
      nodes[node] = result.add(op::InputEmbeds{0, previous_.width});
    } else if (std::holds_alternative<op::MergeEmbeddings>(op)) {
      nodes.bypass(node);
    } else if (attention != nullptr && attention->cache >= std::ssize(target.graph.caches())) {
      nodes.copy(node,
                 op::MaskedAttention{*attention, op::MaskedAttention::AttentionMask::kDecoderSelfAttention});
    } else if (const auto* indexer = std::get_if<op::Indexer>(&op)) {
      nodes.copy(node, op::Indexer{indexer->cache, indexer->top_k, 1});
    } else {
      nodes.copy(node);
    }
  }
  result.add_output(kDraftHiddenStates, nodes[hidden_states_.node]);
  return result;
}

}  // namespace sluice::models
