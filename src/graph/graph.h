// A model's forward pass, recorded once at load.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graph/ops.h"

namespace sluice {

// The result of a node.
struct Value {
  int node = -1;
  int width = 0;
};

struct Node {
  Op op;
  std::vector<Value> inputs;
  int width = 0;
};

// Nodes run in the order they were added, and the last one gives the logits. A model need not pick out the
// rows that want logits: a backend computes for those alone whatever feeds no cache. Adjacent Linear nodes
// with one input, such as q, k and v, run as one job.
class Graph {
 public:
  // Throws std::invalid_argument naming the op, what it needed and what it got.
  Value add(Op op, std::vector<Value> inputs = {});
  // The number by which KvWrite and Attention name it.
  int add_cache(const KvCache& cache);

  // Offers a value to ModelRunner::read_output, beside the last node's, which is kMainOutput. Throws
  // std::invalid_argument for a name that is taken, or a value that has no columns or is an encoder's.
  void add_output(std::string_view name, Value value);

  // For an encoder-decoder model. The nodes so far run on the rows of InputEmbeds alone, and later ones on
  // all other rows. Only caches pass from the one part to the other.
  void end_encoder();

  // An MTP or EAGLE head: a second entry point, over the same caches, that has no recurrent state. A pass
  // that records a graph anew leaves it out.
  void set_draft_head(Graph head);

  const Graph* draft_head() const { return draft_head_.get(); }  // may be null
  int encoder_nodes() const { return encoder_nodes_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<KvCache>& caches() const { return caches_; }
  const std::map<std::string, Value, std::less<>>& outputs() const { return outputs_; }

 private:
  std::vector<Node> nodes_;
  std::vector<KvCache> caches_;
  std::map<std::string, Value, std::less<>> outputs_;
  int encoder_nodes_ = 0;
  std::shared_ptr<const Graph> draft_head_;
};

}  // namespace sluice
