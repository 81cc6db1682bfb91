// Qwen4, dense or MoE: Qwen3.5's mixers between gated hyper-connections, with attention over the
// blocks that an indexer chooses (QSA), and per-layer embeddings of n-grams (PLE).
#include <algorithm>
#include <cmath>
#include <memory>
#include <set>
#include <utility>

#include "models/families/family.h"
#include "models/families/vision_towers.h"
#include "models/heads/mtp.h"
#include "models/mamba2.h"
#include "models/moe.h"
#include "models/ngram_embedding.h"
#include "models/qwen_hybrid.h"

namespace sluice::models {
namespace {

constexpr int kMaxSize = 1 << 12;

int stream_count(const Builder& b) { return b.config.integer("hc_count", 2, 64); }

// Each stream is normalized alone, and has weights of its own.
Value stream_norm(Builder& b, Value x, const std::string& module) {
  const Value normed = b.graph.add(b.rms(x.width / stream_count(b)), {x});
  return b.graph.add(op::Affine{b.load_rms_norm(module, x.width).weight}, {normed});
}

struct Mixed {
  Value input;             // of the block
  Value injection_logits;  // for each stream, where a block follows
};

Mixed mix_streams(Builder& b, Value x, const std::string& prefix, bool injects) {
  const int streams = stream_count(b);
  const Value normed = stream_norm(b, x, prefix + "hc_norm");
  Value gate = b.linear(normed, prefix + "input_mix_weight_down", b.config.size("hc_lowrank"));
  const Value injection = injects ? b.linear(normed, prefix + "block_inject_weight", streams) : Value();
  gate = b.linear(b.activate(Activation::kSilu, b.scale(gate, 1.0 / streams)), prefix + "input_mix_weight_up",
                  x.width);
  return {
      b.scale(b.graph.add(op::Sum{1, streams}, {b.glu(Activation::kSigmoid, gate, normed)}), 1.0 / streams),
      injection};
}

template <typename Block>
Value hyper_connection(Builder& b, Value x, const std::string& prefix, const Block& block) {
  const Mixed mixed = mix_streams(b, x, prefix, true);
  const Value y = block(mixed.input);
  const Value gains =
      b.scale(b.activate(Activation::kSigmoid, b.scale(mixed.injection_logits, 1.0 / stream_count(b))), 2);
  return b.add(x, b.graph.add(op::MixStreams{1}, {gains, y}));
}

Value per_layer_embedding(Builder& b, Value x, const std::string& prefix, int index) {
  const int streams = stream_count(b);
  const int hidden_size = x.width / streams;
  const Value embedding = ngram_embedding(b, prefix + "ple_embedding.", index);
  Value keys = b.linear(embedding, prefix + "key_proj", x.width);
  const Value value = b.linear(embedding, prefix + "value_proj", hidden_size);
  keys = stream_norm(b, keys, prefix + "norm_key");
  Value gates = b.glu(Activation::kIdentity, keys, stream_norm(b, x, prefix + "norm_query"));
  gates = b.scale(b.graph.add(op::Sum{streams, hidden_size}, {gates}), 1 / std::sqrt(hidden_size));
  gates = b.activate(Activation::kSigmoid, b.activate(Activation::kSignedSqrt, gates));
  const Value gated = b.graph.add(op::MixStreams{1}, {gates, value});
  op::CausalConv conv =
      load_causal_conv(b, prefix + "conv1d", x.width, "ple_conv_kernel_size", Activation::kSilu);
  conv.dilation = b.config.size("ngram_size");
  return b.add(gated, b.graph.add(std::move(conv), {stream_norm(b, gated, prefix + "norm_conv")}));
}

// The angles of the token this many before each.
Value earlier_angles(Builder& b, Value cos_sin, int tokens) {
  if (tokens == 0) return cos_sin;
  if (const auto* plain = std::get_if<op::RopeCosSin>(&b.graph.nodes()[cos_sin.node].op))
    return b.graph.add(op::RopeCosSin{plain->frequencies, plain->scale, -tokens});
  // Within an image, positions do not count tokens. A convolution with only its older tap delays the angles.
  op::CausalConv delay{.taps = 2, .activation = Activation::kIdentity, .dilation = tokens};
  for (int i = 0; i < cos_sin.width; ++i) delay.weight.insert(delay.weight.end(), {1, 0});
  return b.graph.add(std::move(delay), {cos_sin});
}

// A block's key is the mean of its tokens', at the position of the first.
Value choose_blocks(Builder& b, Value x, const std::string& prefix, const RotaryEmbedding& rotary,
                    int block_size) {
  const Config& config = b.config;
  if (config.size("indexer_kv_heads") != 1) config.refuse("indexer_kv_heads", "1");
  const int budget = config.integer("indexer_budget", 1, 16 * kMaxSize);
  if (budget % block_size != 0) config.refuse("indexer_budget", "a multiple of indexer_compress_ratio");
  const int dim = config.integer("indexer_head_dim", rotary.cos_sin.width, kMaxSize);
  const int width = config.integer("indexer_n_heads", 1, kMaxSize) * dim;
  const auto project = [&](const char* part, int first, int count) {
    if (b.weights.is_gguf()) return b.linear(x, prefix + part, count);
    return b.apply(b.load_linear(prefix + "index_qk_proj", width + dim, x.width).select_outputs(first, count),
                   x);
  };
  Value queries = project("q_proj", 0, width);
  Value key = b.graph.add(op::Compress{block_size, dim}, {project("k_proj", width, dim)});
  const op::Rope rope{dim, rotary.rope.pair_distance};
  key = b.rms_norm(key, prefix + "k_layernorm");
  key = b.rope(key, {earlier_angles(b, rotary.cos_sin, block_size - 1), rope});
  const int cache = b.graph.add_cache(
      {.heads = 1, .head_dim = dim, .values = KvCache::Values::kNone, .compress_ratio = block_size});
  b.graph.add(op::KvWrite{cache}, {key});
  queries = b.rope(b.rms_norm(queries, prefix + "q_layernorm", dim), {rotary.cos_sin, rope});
  return b.graph.add(op::Indexer{cache, budget / block_size}, {queries});
}

Value sparse_attention(Builder& b, Value x, const std::string& prefix, const RotaryEmbedding& rotary) {
  const int block_size = b.config.integer("indexer_compress_ratio", 1, kMaxSize);
  const Value blocks = choose_blocks(b, x, prefix + "indexer.", rotary, block_size);
  return gated_attention(b, x, prefix, [&](const Qkv& qkv) {
    const AttentionHeads heads = b.heads();
    const int cache = b.graph.add_cache({heads.num_kv_heads, heads.head_dim});
    b.graph.add(op::KvWrite{cache}, {b.rope(qkv.keys, rotary), qkv.values});
    const op::Attention attention{cache, 1 / std::sqrt(static_cast<float>(heads.head_dim))};
    return b.graph.add(op::SparseAttention{attention, block_size}, {b.rope(qkv.queries, rotary), blocks});
  });
}

bool is_dense(const Config& config) {
  return config.word("model_type") == "qwen4_text" || config.word("model_type") == "qwen4";
}

RotaryEmbedding rotary_of(Builder& b) {
  return b.is_multimodal ? b.mrope(b.heads().head_dim, {11, 11, 10}) : b.rotary(b.heads().head_dim);
}

Value feed_forward(Builder& b, Value x, const std::string& layer) {
  return hyper_connection(b, x, layer + "mlp_hyper_connection.", [&](Value input) {
    return is_dense(b.config)
               ? b.mlp(input, layer + "mlp.", b.config.size("intermediate_size"), Activation::kSilu)
               : gated_shared_expert_moe_block(b, input, layer + "mlp.",
                                               b.config.flag("norm_topk_prob", true));
  });
}

void build(Builder& b) {
  const Config& config = b.config;
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const std::vector<bool> is_full =
      b.full_attention_layers("linear_attention", config.size("full_attention_interval", 4));
  const std::string output_gate = config.word("output_gate_type", "silu");
  if (output_gate != "silu" && output_gate != "sigmoid") config.refuse("output_gate_type", "silu or sigmoid");
  const std::vector<double> listed =
      is_dense(config) ? std::vector<double>() : config.numbers("ple_layer_ids");
  const std::set<double> ple_layers(listed.begin(), listed.end());  // counted from 1
  const RotaryEmbedding rotary = rotary_of(b);
  Value x = b.embed();
  if (b.is_multimodal) x = b.graph.add(op::MergeEmbeddings{}, {x});
  x = b.graph.add(op::Concat{}, std::vector(stream_count(b), x));
  int ple_count = 0;
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    b.layer_inputs.push_back(x);
    if (ple_layers.contains(i + 1)) x = b.add(x, per_layer_embedding(b, x, layer + "ple.", ple_count++));
    x = hyper_connection(b, x, layer + "attn_hyper_connection.", [&](Value input) {
      return is_full[i] ? sparse_attention(b, input, layer + "self_attn.", rotary)
                        : gated_delta_net(b, input, layer + "linear_attn.", DeltaProjections::kSeparate,
                                          output_gate == "silu" ? Activation::kSilu : Activation::kSigmoid);
    });
    x = feed_forward(b, x, layer);
  }
  b.layer_inputs.push_back(x);
  if (ple_count != std::ssize(ple_layers))
    config.refuse("ple_layer_ids", "numbers of layers, counted from 1");
  b.lm_head(mix_streams(b, x, "hyper_connection_mixer.", false).input);
}

// Each stream's projection, plus that of the embeddings. llama.cpp's converter joins the two matrices.
Value project_streams(Builder& b, Value embeddings, Value hidden, const MtpModules& modules) {
  const int width = embeddings.width;
  const bool is_joined = b.weights.is_gguf();
  const LinearWeights projection = is_joined ? b.load_linear(modules.projection, width, 2 * width)
                                             : b.load_linear(modules.outer + "fc_hidden", width, width);
  if (!is_joined) embeddings = b.linear(embeddings, modules.outer + "fc_embedding", width);
  std::vector<Value> streams;
  for (int first = 0; first < hidden.width; first += width) {
    const Value stream = b.graph.add(op::Columns{index_range(first, width)}, {hidden});
    streams.push_back(is_joined ? b.apply(projection, b.graph.add(op::Concat{}, {embeddings, stream}))
                                : b.add(b.apply(projection, stream), embeddings));
  }
  return b.graph.add(op::Concat{}, std::move(streams));
}

// The head reads all the streams. It attends to every position, since its indexer would need recurrent state.
void build_mtp(HeadBuilder& b, const MtpModules& modules) {
  b.norm_offset = b.weights.is_gguf() ? 0 : 1;
  const std::string& layer = modules.layer;
  const Value hidden = stream_norm(b, b.previous(b.target.layer_inputs.back()), modules.hidden_norm);
  Value x = project_streams(b, b.rms_norm(mtp_embeddings(b), modules.embedding_norm), hidden, modules);
  x = hyper_connection(b, x, layer + "attn_hyper_connection.", [&](Value input) {
    return gated_attention(b, input, layer + "self_attn.", rotary_of(b));
  });
  x = feed_forward(b, x, layer);
  b.set_outputs(x,
                b.target_lm_head(mix_streams(b, x, modules.outer + "hyper_connection_mixer.", false).input));
}

void translate_gguf_config(Config& config, const Weights& weights) {
  translate_gguf_hybrid_config(config, weights);
  for (const auto& [key, gguf_key] : {std::pair{"hc_count", "hyper_connection.count"},
                                      {"hc_lowrank", "hyper_connection.low_rank"},
                                      {"indexer_n_heads", "attention.indexer.head_count"},
                                      {"indexer_head_dim", "attention.indexer.key_length"},
                                      {"indexer_budget", "attention.indexer.top_k"},
                                      {"ngram_size", "ple.ngram_size"},
                                      {"heads_per_ngram", "ple.heads_per_ngram"},
                                      {"ple_conv_kernel_size", "ple.conv_kernel"},
                                      {"eos_token_id", "ple.eos_token_id"}})
    config.copy(key, config, gguf_key);
  config.set_word("output_gate_type", "sigmoid");  // the file has no key for it, and llama.cpp assumes this
  const std::vector<double> ratios = config.numbers("attention.compress_ratios");
  config.set_number("indexer_compress_ratio", ratios.empty() ? 0 : std::ranges::max(ratios));
  std::vector<double> layers = config.numbers("ple.layers");
  if (layers.empty()) return;
  if (layers.size() > 1) config.refuse("ple.layers", "one layer, since the file has one table");
  config.set_numbers("ple_layer_ids", {layers.front() + 1});
  config.set_number("ple_embed_dim", config.positive("embedding_length_per_layer_input") *
                                         (config.size("ngram_size") - 1) * config.size("heads_per_ngram"));
}

// The n-grams over an image are of its placeholder token.
std::shared_ptr<const Vision> load_vision_tower(const VisionCheckpoint& files) {
  auto vision = std::make_shared<Vision>(*load_qwen3_5_vision_tower(files));
  vision->placeholder_token = vision->placeholder;
  return vision;
}

void standardize_config(Config& config) {
  std::vector<std::string> types = config.words("layer_types");
  std::ranges::replace(types, std::string("indexed_attention"), std::string("full_attention"));
  if (!types.empty()) config.set_words("layer_types", types);
  if (!config.has("indexer_n_heads"))
    config.set_number("indexer_n_heads", config.word("model_type").starts_with("qwen4_moe") ? 4 : 16);
}

}  // namespace

Family qwen4_family() {
  return {.types = {"qwen4_exp_text", "qwen4_text", "qwen4_moe_text", "qwen4_exp", "qwen4", "qwen4_moe"},
          .gguf_architectures = {"qwen4exp"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "partial_rotary_factor": 1, "num_key_value_heads": 2, "head_dim": 256,
                          "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                          "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                          "linear_num_value_heads": 32, "hc_count": 4, "hc_lowrank": 320,
                          "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048,
                          "indexer_compress_ratio": 4, "num_experts": 512, "num_experts_per_tok": 10,
                          "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "seed": 1234,
                          "ngram_vocab_size_base": 20000000, "make_ngram_vocab_size_divisible_by": 128,
                          "max_position_embeddings": 32768, "vocab_size": 248320})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .load_vision_tower = load_vision_tower,
          .standardize_config = standardize_config,
          .build_mtp = build_mtp};
}

}  // namespace sluice::models
