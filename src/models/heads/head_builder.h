// Records a draft head on top of its target's graph.
//
// A head predicts token i + 1 from token i and the target's hidden states at i - 1. Its keys and values for
// that pair are stored at position i, which is one later than in the reference implementations. RoPE is
// relative, so no score changes, and a KV block depends on no later token: the prefix cache needs no rule for
// heads. Position 0 has no such pair, and is masked.
#pragma once

#include <span>
#include <string>

#include "models/builder.h"

namespace sluice::models {

struct Target {
  const Graph& graph;
  const Config& config;
  std::span<const Value> layer_inputs;  // as in Builder
  bool is_multimodal = false;
  int max_model_len = 0;
};

// Its graph starts as a copy of the target's, whose values may feed `previous`.
class HeadBuilder : public Builder {
 public:
  HeadBuilder(const Target& target, const Config& config, const Weights& weights);

  const Target target;

  int target_vocab_size() const { return target.graph.nodes().back().width; }
  Value target_hidden_states() const;  // the input of its lm_head
  Value target_embeddings();
  Value target_lm_head(Value x);

  // The head's input. For the first draft token it is `hidden_states` of the position before, and for each
  // further one the head's own. Call it once.
  Value previous(Value hidden_states);
  // The head's own hidden states, and its logits, which must be the last node.
  void set_outputs(Value hidden_states, Value logits);

  // The target's graph, which now also fills the head's KV cache, with the head as a graph of its own.
  DraftHead finish(std::string name) const;

 private:
  Graph target_with_cache_writes() const;
  Graph head_alone() const;
  std::vector<bool> needed_by(std::initializer_list<Value> outputs, bool beyond_previous) const;

  Value previous_;
  Value hidden_states_;
  Value logits_;
};

}  // namespace sluice::models
