// The pieces that families are made of. Names are transformers', as in Weights.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "models/config.h"
#include "models/model.h"
#include "models/weights.h"

namespace sluice::models {

// A projection before it joins the graph.
struct Dense {
  Projection projection;
  std::vector<int> column_order;  // as in StoredMatrix
  AdapterSite site;               // with no module if no adapter can name it

  // Output `i` of the result is output `rows[i]` of this.
  Dense outputs(const std::vector<int>& rows) const;
  Dense outputs(int first, int count, int step = 1) const;
  // As `outputs`, where that undoes a file's own order and gives transformers'.
  Dense restored(const std::vector<int>& rows) const;
};

// A bias is applied whenever the checkpoint has one; this says whether it may be absent.
enum class Bias { kOptional, kRequired };

struct Rotary {
  Value angles;
  op::Rope rope;
};

struct Heads {
  int query = 0;
  int kv = 0;
  int dim = 0;
};

// Attention as Llama has it, with what its relatives add.
struct SelfAttention {
  Heads heads;
  Rotary rotary;
  int window = 0;
  float scale = 0;  // 0 for 1 / sqrt(heads.dim)
  Bias bias = Bias::kOptional;
  bool norms_heads = false;        // q_norm and k_norm
  bool interleaves_pairs = false;  // the stored rows of each head put rope's pairs side by side
  std::vector<float> sinks;
};

class Builder {
 public:
  Builder(const Config& config, const Weights& weights, int context);

  const Config& config;
  const Weights& weights;
  const int context;  // LoadOptions::context

  Graph graph;
  int max_context = 0;    // a family leaves 0 for max_position_embeddings
  float norm_offset = 0;  // added to the weights of rms_norm
  bool pools = false;     // as in LoadOptions
  bool takes_images = false;
  std::vector<std::pair<int, AdapterSite>> adapter_sites;  // by the node of each one's projection

  int layer_count() const;
  Heads heads(const Config& overrides) const;
  Heads heads() const { return heads(config); }
  Activation activation(std::string_view key) const;
  // For each layer, whether "layer_types" says "full_attention" rather than `other_type`. Without that list,
  // every `period`th layer does.
  std::vector<bool> full_layers(std::string_view other_type, int period) const;

  Value add(Value a, Value b) { return graph.add(op::Add{}, {a, b}); }
  Value scale(Value x, double factor);
  Value glu(Activation activation, Value gate, Value up) {
    return graph.add(op::Glu{{activation}}, {gate, up});
  }

  Dense dense(const std::string& module, int outputs, int inputs, Bias bias = Bias::kOptional) const;
  Value apply(Dense dense, Value x);
  Value linear(Value x, const std::string& module, int outputs, Bias bias = Bias::kOptional);

  op::Norm rms(int width, std::vector<float> weight = {}) const;
  Value rms_norm(Value x, const std::string& module) { return rms_norm(x, module, x.width); }
  Value rms_norm(Value x, const std::string& module, int width);

  // With a weight and a bias.
  Value layer_norm(Value x, const std::string& module, double epsilon);
  Value activate(Activation activation, Value x) { return graph.add(op::Activate{activation}, {x}); }
  // Attention in which each row sees all of its span. It needs its keys and values only for the step, so all
  // such layers share one cache.
  Value attend_whole(Value queries, Value keys, Value values, const Heads& heads, float scale);
  // `count` heads that divide `width`, by the setting `key`.
  Heads even_heads(std::string_view key, int width) const;

  Rotary rotary(int head_dim, std::string_view layer_type = "");
  Value rope(Value x, const Rotary& rotary) { return graph.add(rotary.rope, {x, rotary.angles}); }
  // Gives the new cache's number.
  int write_cache(Value keys, Value values, const Heads& heads, int window);
  Value self_attention(Value x, const std::string& prefix, const SelfAttention& attention);

  Value mlp(Value x, const std::string& prefix, int inner, Activation activation);
  // From a module for each expert, or from stacks of all their matrices.
  std::vector<op::Experts::Expert> experts(const std::string& prefix, int count, int inner, int outer,
                                           Bias bias = Bias::kOptional) const;
  // A stack of `count` projections as one, with the biases in the tensor `bias` if that is not empty.
  Dense stack(const std::string& module, const std::string& bias, int count, int outputs, int inputs) const;

  Value embed() { return embed("embed_tokens", config.size("hidden_size")); }
  Value embed(const std::string& module, int width);
  // Ends the graph with lm_head, or the embeddings where they are tied, and any soft cap.
  void logits(Value x);

 private:
  MatrixPtr embeddings_;
  std::optional<int> shared_cache_;
  struct {
    int source = -1;
    std::vector<int> order;
    Value result;
  } last_reordering_;
};

// "layers.3."
std::string layer_prefix(int layer);

std::vector<int> index_range(int first, int count, int step = 1);

}  // namespace sluice::models
