// Gemma 4's vision tower, and the 12B's, which has no attention. Both scale every image to about the same
// number of tokens.
#include <algorithm>

#include "models/families/vision_towers.h"

namespace sluice::models {
namespace {

constexpr int kMaxTokens = 1120;
constexpr const char* kPositions = "vision_tower.patch_embedder.position_embedding_table";

Grid target_grid(double height, double width, int side, int max_tokens) {
  const double factor = std::sqrt(static_cast<double>(max_tokens) * side * side / (height * width));
  const auto rows = static_cast<int>(factor * height / side);
  const auto columns = static_cast<int>(factor * width / side);
  if (rows == 0) return {1, std::min(static_cast<int>(width / height), max_tokens)};
  if (columns == 0) return {std::min(static_cast<int>(height / width), max_tokens), 1};
  return {rows, columns};
}

// The small models clamp each linear layer's input and output to the ranges seen in training.
Value clipped_linear(Builder& b, Value x, const std::string& module, int outputs) {
  const auto clip = [&](Value value, const std::string& end) {
    if (!b.config.flag("use_clipped_linears")) return value;
    const op::Clamp clamp{b.weights.floats(module + end + "_min", {}).front(),
                          b.weights.floats(module + end + "_max", {}).front()};
    return b.graph.add(clamp, {value});
  };
  return clip(b.linear(clip(x, ".input"), module + ".linear", outputs), ".output");
}

Value attention(Builder& b, Value x, const std::string& prefix, const AttentionHeads& heads,
                const RotaryEmbedding& rotary) {
  // 2-D RoPE rotates each half of a head separately. Swapping the middle quarters lets one op::Rope do both.
  const auto project_and_rotate = [&](const std::string& name, int count) {
    const Value projected = clipped_linear(b, x, prefix + name + "_proj", count * heads.head_dim);
    const int quarter = heads.head_dim / 4;
    std::vector<int> columns = index_range(0, projected.width);
    for (int& column : columns) column += std::array{0, quarter, -quarter, 0}[column / quarter % 4];
    const Value normed = b.rms_norm(projected, prefix + name + "_norm", heads.head_dim);
    return b.rope(b.graph.add(op::Columns{std::move(columns)}, {normed}), rotary);
  };
  const Value queries = project_and_rotate("q", heads.num_heads);
  const Value keys = project_and_rotate("k", heads.num_kv_heads);
  const Value values =
      b.graph.add(b.rms(heads.head_dim), {clipped_linear(b, x, prefix + "v_proj", keys.width)});
  return clipped_linear(b, b.encoder_attention(queries, keys, values, heads, 1), prefix + "o_proj", x.width);
}

Value mlp(Builder& b, Value x, const std::string& prefix) {
  const int intermediate_size = b.config.size("intermediate_size");
  const Value gate = clipped_linear(b, x, prefix + "gate_proj", intermediate_size);
  const Value up = clipped_linear(b, x, prefix + "up_proj", intermediate_size);
  return clipped_linear(b, b.glu(b.activation("hidden_activation"), gate, up), prefix + "down_proj", x.width);
}

void build_encoder(Builder& b, int width, int patch, const AttentionHeads& heads) {
  const int pixels = 3 * patch * patch;
  Value x =
      b.linear(b.graph.add(op::InputEmbeds{0, pixels}), "vision_tower.patch_embedder.input_proj", width);
  x = b.add(x, b.graph.add(op::InputEmbeds{pixels, width}));
  const RotaryEmbedding rotary{b.graph.add(op::InputEmbeds{pixels + width, heads.head_dim}),
                               {heads.head_dim, heads.head_dim / 2}};
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = "vision_tower.encoder." + layer_prefix(i);
    const Value attn_output =
        attention(b, b.rms_norm(x, layer + "input_layernorm"), layer + "self_attn.", heads, rotary);
    x = b.add(x, b.rms_norm(attn_output, layer + "post_attention_layernorm"));
    const Value mlp_output = mlp(b, b.rms_norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp.");
    x = b.add(x, b.rms_norm(mlp_output, layer + "post_feedforward_layernorm"));
  }
}

// (x - bias) * scale, as a diagonal linear layer, since no op scales each column by its own factor.
LinearWeights standardizer(const Weights& weights, int width) {
  std::vector<float> bias = weights.floats("vision_tower.std_bias", {width});
  const std::vector<float> scale = weights.floats("vision_tower.std_scale", {width});
  std::vector<float> diagonal(scale.size() * width);
  for (size_t i = 0; i < scale.size(); ++i) {
    diagonal[i * width + i] = scale[i];
    bias[i] *= -scale[i];
  }
  return {{float_matrix(width, width, std::move(diagonal)), std::move(bias)}};
}

void build_merger(Builder& b, int width, int patches, int outputs) {
  Value x = b.graph.add(op::InputEmbeds{0, width});
  for (int i = 1; i < patches; ++i) x = b.add(x, b.graph.add(op::InputEmbeds{i * width, width}));
  x = b.scale(x, std::sqrt(width) / patches);
  if (b.config.flag("standardize")) x = b.apply(standardizer(b.weights, width), x);
  b.linear(b.graph.add(b.rms(width), {x}), "embed_vision.embedding_projection", outputs);
}

// The tokens around an image, and its size.
Vision without_graphs(const VisionCheckpoint& files, int patch, int merge) {
  const int last_token = files.text.size("vocab_size", 262144) - 1;
  const Config& processor = files.processor;
  Vision vision{.patch = patch,
                .merge = merge,
                .max_tokens = processor.has("max_soft_tokens")
                                  ? processor.integer("max_soft_tokens", 1, kMaxTokens)
                                  : 280,
                .open = files.root.integer("boi_token_id", 0, last_token),
                .placeholder = files.root.integer("image_token_id", 0, last_token),
                .close = files.root.integer("eoi_token_id", 0, last_token),
                .placeholder_token =
                    files.text.has("pad_token_id") ? files.text.integer("pad_token_id", 0, last_token) : 0,
                .bidirectional = files.text.word("use_bidirectional_attention") == "vision"};
  vision.grid_for = [side = vision.patch * vision.merge, max_tokens = vision.max_tokens](int height,
                                                                                         int image_width) {
    return target_grid(height, image_width, side, max_tokens);
  };
  vision.grid_with_kwargs = [side = vision.patch * vision.merge, max_tokens = vision.max_tokens](
                                int height, int image_width, const Config& kwargs) {
    return target_grid(height, image_width, side, kwargs.size("max_soft_tokens", max_tokens));
  };
  return vision;
}

void append_sum_of_rows(const Matrix& table, int first, int second, std::vector<float>& out) {
  const size_t start = out.size();
  std::vector<float> entry(table.columns());
  out.resize(start + entry.size());
  EncodedRow stored;
  stored.resize(table.encoding(), table.columns());
  for (const int row : {first, second}) {
    table.read_row(row, stored);
    decode_row(table.encoding(), stored, entry);
    for (size_t i = 0; i < entry.size(); ++i) out[start + i] += entry[i];
  }
}

}  // namespace

std::shared_ptr<const Vision> load_gemma4_vision_tower(const VisionCheckpoint& files) {
  if (!files.has(std::string("model.") + kPositions)) return nullptr;
  Config config = files.root.child("vision_config");
  config.default_to(
      Config(R"({"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "patch_size": 16,
                               "head_dim": 64, "pooling_kernel_size": 3, "position_embedding_size": 10240})",
             "the family's defaults"));
  const auto weights = files.weights("model.");
  const int width = config.integer("hidden_size", 1, kMaxVisionHiddenSize);
  Vision vision =
      without_graphs(files, config.integer("patch_size", 1, 64), config.integer("pooling_kernel_size", 1, 8));

  Builder encoder(config, *weights, 0);
  const AttentionHeads heads = encoder.heads();
  if (heads.head_dim % 4 != 0) config.refuse("head_dim", "a multiple of 4");
  build_encoder(encoder, width, vision.patch, heads);
  vision.encoder = std::move(encoder.graph);
  Builder merger(config, *weights, 0);
  build_merger(merger, width, vision.merge * vision.merge, files.text.size("hidden_size"));
  vision.merger = std::move(merger.graph);

  const int num_positions =
      config.integer("position_embedding_size", vision.max_tokens * vision.merge, Config::kMaxSize);
  vision.add_patch = [table = plain_matrix(weights->tensor(kPositions, {2, num_positions, width})),
                      num_positions, head_dim = heads.head_dim,
                      theta = config.child("rope_parameters").positive("rope_theta", 100)](
                         std::span<const uint8_t> rgb, int row, int column, Grid, std::vector<float>& out) {
    for (const uint8_t value : rgb) out.push_back(static_cast<float>(value / 127.5 - 1));
    append_sum_of_rows(*table, column, num_positions + row, out);
    append_2d_rope_cos_sin(column, row, head_dim, theta, out);
  };
  return std::make_shared<Vision>(std::move(vision));
}

std::shared_ptr<const Vision> load_gemma4_unified_vision_tower(const VisionCheckpoint& files) {
  constexpr double kEpsilon = 1e-5;
  // transformers' own modules are nested differently from the published tensors.
  const bool is_published = files.has("model.vision_embedder.pos_embedding");
  if (!is_published && !files.has("model.embed_vision.pos_embedding")) return nullptr;
  const std::string prefix = is_published ? "vision_embedder." : "embed_vision.";
  Config config = files.root.child("vision_config");
  config.default_to(Config(R"({"rms_norm_eps": 1e-6, "patch_size": 16, "pooling_kernel_size": 3,
                               "mm_embed_dim": 3840, "mm_posemb_size": 1120})",
                           "the family's defaults"));
  const auto weights = files.weights("model.");
  const int width = config.integer("mm_embed_dim", 1, kMaxVisionHiddenSize);
  // One patch is all the pixels of a token.
  Vision vision = without_graphs(
      files, config.integer("patch_size", 1, 64) * config.integer("pooling_kernel_size", 1, 8), 1);
  Config text = files.text;
  text.default_to(Config(R"({"use_bidirectional_attention": "vision"})", "the family's defaults"));
  vision.bidirectional = text.word("use_bidirectional_attention") == "vision";

  Builder encoder(config, *weights, 0);
  const int pixels = 3 * vision.patch * vision.patch;
  Value x = encoder.layer_norm(encoder.graph.add(op::InputEmbeds{0, pixels}), prefix + "patch_ln1", kEpsilon);
  x = encoder.linear(x, prefix + "patch_dense", width, Bias::kRequired);
  x = encoder.layer_norm(x, prefix + "patch_ln2", kEpsilon);
  encoder.layer_norm(encoder.add(x, encoder.graph.add(op::InputEmbeds{pixels, width})), prefix + "pos_norm",
                     kEpsilon);
  vision.encoder = std::move(encoder.graph);
  Builder merger(config, *weights, 0);
  x = merger.graph.add(merger.rms(width), {merger.graph.add(op::InputEmbeds{0, width})});
  const std::string projector = is_published ? "embed_vision." : "embed_vision.multimodal_embedder.";
  merger.linear(x, projector + "embedding_projection", files.text.size("hidden_size"));
  vision.merger = std::move(merger.graph);

  const int num_positions = config.integer("mm_posemb_size", vision.max_tokens, Config::kMaxSize);
  vision.add_patch = [table =
                          plain_matrix(weights->tensor(prefix + "pos_embedding", {num_positions, 2, width}))](
                         std::span<const uint8_t> rgb, int row, int column, Grid, std::vector<float>& out) {
    for (const uint8_t value : rgb) out.push_back(static_cast<float>(value / 255.0));
    append_sum_of_rows(*table, 2 * column, 2 * row + 1, out);
  };
  return std::make_shared<Vision>(std::move(vision));
}

}  // namespace sluice::models
