// The vision tower of Qwen3.5 and Qwen3-VL. It takes an image at about its native resolution. Qwen3-VL's also
// gives DeepStack features, from some of its blocks.
#include <algorithm>

#include "models/families/vision_towers.h"

namespace sluice::models {
namespace {

constexpr double kEpsilon = 1e-6;
constexpr int kChannels = 3;
// Published configs allow eight times this, which takes a CPU many minutes. A 1920 by 1080 screen fits.
constexpr int kDefaultMaxPixels = 2048 * 32 * 32;
constexpr int kMaxTokens = 16384;

struct PixelLimits {
  int min_pixels = 0;
  int max_pixels = 0;
};

PixelLimits read_limits(const Config& processor, int cell) {
  const Config size = processor.child("size");
  const int fallback = std::min(size.size("longest_edge", kDefaultMaxPixels), kDefaultMaxPixels);
  const int max_pixels =
      processor.has("max_pixels") ? processor.integer("max_pixels", cell, Config::kMaxSize) : fallback;
  return {std::min(processor.size("min_pixels", size.size("shortest_edge", cell)), max_pixels), max_pixels};
}

Grid smart_resize(double height, double width, int side, PixelLimits limits, int max_tokens) {
  double rows = std::nearbyint(height / side);
  double columns = std::nearbyint(width / side);
  if (rows * columns * side * side > limits.max_pixels) {
    const double shrink = std::sqrt(height * width / limits.max_pixels);
    rows = std::floor(height / shrink / side);
    columns = std::floor(width / shrink / side);
  } else if (rows * columns * side * side < limits.min_pixels) {
    const double grow = std::sqrt(limits.min_pixels / (height * width));
    rows = std::ceil(height * grow / side);
    columns = std::ceil(width * grow / side);
  }
  // Only an image of extreme aspect ratio is still out of bounds.
  const int kept_rows = std::clamp(static_cast<int>(rows), 1, max_tokens);
  return {kept_rows, std::clamp(static_cast<int>(columns), 1, max_tokens / kept_rows)};
}

// The learned position embeddings are a square grid, interpolated bilinearly to the image's size.
class PositionEmbeddings {
 public:
  PositionEmbeddings(const Config& config, const Weights& weights, int width)
      : side_(static_cast<int>(std::sqrt(config.size("num_position_embeddings")))),
        width_(width),
        table_(weights.floats("pos_embed.weight", {config.size("num_position_embeddings"), width})) {}

  void add(int row, int column, Grid patches, std::vector<float>& out) const {
    const size_t start = out.size();
    out.resize(start + width_);
    for (const auto& [y, y_weight] : neighbours(row, patches.rows)) {
      for (const auto& [x, x_weight] : neighbours(column, patches.columns)) {
        const float* entry = &table_[static_cast<size_t>(y * side_ + x) * width_];
        for (int i = 0; i < width_; ++i) out[start + i] += entry[i] * (y_weight * x_weight);
      }
    }
  }

 private:
  std::array<std::pair<int, float>, 2> neighbours(int index, int count) const {
    const float place = static_cast<float>(index * (side_ - 1)) / static_cast<float>(std::max(count - 1, 1));
    const int before = static_cast<int>(place);
    return {{{before, 1 - (place - before)}, {std::min(before + 1, side_ - 1), place - before}}};
  }

  int side_;
  int width_;
  std::vector<float> table_;
};

// The stored Conv3d is [out, channels, frames, height, width]. An image is repeated in every frame, so the
// frames' weights are summed into one linear layer.
LinearWeights patch_embed(const Builder& b, int width, int patch) {
  const int frames = b.config.integer("temporal_patch_size", 1, 8);
  const size_t area = static_cast<size_t>(patch) * patch;
  const std::vector<float> stored =
      b.weights.floats("patch_embed.proj.weight", {width, kChannels, frames, patch, patch});
  std::vector<float> weights(stored.size() / frames);
  for (size_t at = 0; at < stored.size(); ++at) {
    const size_t plane = at / area / frames;
    weights[(plane / kChannels * area + at % area) * kChannels + plane % kChannels] += stored[at];
  }
  return {{float_matrix(width, kChannels * patch * patch, std::move(weights)),
           b.weights.floats("patch_embed.proj.bias", {width})}};
}

// Each patch's result is the last state, normed, then the states after the `deepstack` blocks. Returns, for
// each of those, its place in that list.
std::vector<int> build_encoder(Builder& b, int width, int patch, const AttentionHeads& heads,
                               const std::vector<double>& deepstack) {
  std::vector<Value> features;
  std::vector<int> places;
  const int pixels = kChannels * patch * patch;
  Value x = b.apply(patch_embed(b, width, patch), b.graph.add(op::InputEmbeds{0, pixels}));
  x = b.add(x, b.graph.add(op::InputEmbeds{pixels, width}));
  const RotaryEmbedding rotary{b.graph.add(op::InputEmbeds{pixels + width, heads.head_dim}),
                               {heads.head_dim, heads.head_dim / 2}};
  for (int i = 0; i < b.config.integer("depth", 1, 1024); ++i) {
    const std::string block = "blocks." + std::to_string(i) + ".";
    const Value normed = b.layer_norm(x, block + "norm1", kEpsilon);
    const LinearWeights fused = b.load_linear(block + "attn.qkv", 3 * width, width);
    Value queries = b.apply(fused.select_outputs(0, width), normed);
    const Value keys = b.apply(fused.select_outputs(width, width), normed);
    const Value values = b.apply(fused.select_outputs(2 * width, width), normed);
    queries = b.rope(queries, rotary);
    const Value attn_output = b.encoder_attention(queries, b.rope(keys, rotary), values, heads,
                                                  1 / std::sqrt(static_cast<float>(heads.head_dim)));
    x = b.add(x, b.linear(attn_output, block + "attn.proj", width));
    const Value intermediate = b.linear(b.layer_norm(x, block + "norm2", kEpsilon), block + "mlp.linear_fc1",
                                        b.config.size("intermediate_size"));
    x = b.add(
        x, b.linear(b.activate(b.activation("hidden_act"), intermediate), block + "mlp.linear_fc2", width));
    if (const auto found = std::ranges::find(deepstack, i); found != deepstack.end()) {
      features.push_back(x);
      places.push_back(static_cast<int>(found - deepstack.begin()));
    }
  }
  features.insert(features.begin(), b.layer_norm(x, "merger.norm", kEpsilon));
  if (!places.empty()) b.graph.add(op::Concat{}, features);
  return places;
}

// Each token's result is its embedding, then its DeepStack features.
void build_merger(Builder& b, int width, int patches, const std::vector<int>& places, int outputs) {
  const int states = 1 + static_cast<int>(places.size());
  const auto input = [&](int state) {
    if (states == 1) return b.graph.add(op::InputEmbeds{0, patches * width});
    std::vector<Value> parts(patches);
    for (int i = 0; i < patches; ++i)
      parts[i] = b.graph.add(op::InputEmbeds{(i * states + state) * width, width});
    return patches == 1 ? parts.front() : b.graph.add(op::Concat{}, parts);
  };
  const auto mlp = [&](Value x, const std::string& prefix) {
    x = b.activate(Activation::kGeluErf, b.linear(x, prefix + "linear_fc1", x.width));
    return b.linear(x, prefix + "linear_fc2", outputs);
  };
  std::vector<Value> results{mlp(input(0), "merger.")};
  for (int state = 1; state < states; ++state) {
    const std::string prefix = "deepstack_merger_list." + std::to_string(places[state - 1]) + ".";
    results.push_back(mlp(b.layer_norm(input(state), prefix + "norm", kEpsilon), prefix));
  }
  if (states > 1) b.graph.add(op::Concat{}, results);
}

std::vector<double> per_channel(const Config& processor, std::string_view key) {
  std::vector<double> values = processor.has(key) ? processor.numbers(key) : std::vector(kChannels, 0.5);
  if (values.size() != kChannels) processor.refuse(key, "three numbers");
  return values;
}

std::vector<double> image_std(const Config& processor) {
  std::vector<double> values = per_channel(processor, "image_std");
  if (std::ranges::min(values) < kEpsilon) processor.refuse("image_std", "three positive numbers");
  return values;
}

std::shared_ptr<const Vision> load_tower(const VisionCheckpoint& files,
                                         const std::vector<double>& deepstack) {
  if (!files.has("model.visual.pos_embed.weight")) return nullptr;
  Config config = files.root.child("vision_config");
  config.default_to(Config(R"({"hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "spatial_merge_size": 2,
                               "temporal_patch_size": 2, "num_position_embeddings": 2304})",
                           "the family's defaults"));
  const auto weights = files.weights("model.visual.");
  const int width = config.integer("hidden_size", 1, kMaxVisionHiddenSize);
  const int last_token = files.text.size("vocab_size", 248320) - 1;
  Vision vision{.patch = config.integer("patch_size", 1, 64),
                .merge = config.integer("spatial_merge_size", 1, 8),
                .open = files.root.integer("vision_start_token_id", 0, last_token),
                .placeholder = files.root.integer("image_token_id", 0, last_token),
                .close = files.root.integer("vision_end_token_id", 0, last_token)};

  Builder encoder(config, *weights, 0);
  const AttentionHeads heads = encoder.mha_heads("num_heads", width);
  if (heads.head_dim % 4 != 0) config.refuse("num_heads", "a count that leaves heads of a multiple of 4");
  const std::vector<int> places = build_encoder(encoder, width, vision.patch, heads, deepstack);
  vision.encoder = std::move(encoder.graph);

  Builder merger(config, *weights, 0);
  build_merger(merger, width, vision.merge * vision.merge, places, files.text.size("hidden_size"));
  vision.merger = std::move(merger.graph);

  const int side = vision.patch * vision.merge;
  const PixelLimits limits = read_limits(files.processor, side * side);
  // Rounding a small image's sides up can exceed max_pixels.
  vision.max_tokens =
      std::min(std::max(limits.max_pixels, 4 * limits.min_pixels) / (side * side) + 1, kMaxTokens);
  vision.grid_for = [side, limits, max_tokens = vision.max_tokens](int height, int image_width) {
    return smart_resize(height, image_width, side, limits, max_tokens);
  };
  vision.grid_with_kwargs = [side, limits](int height, int image_width, const Config& kwargs) {
    const int max_pixels = kwargs.size("max_pixels", limits.max_pixels);
    const int min_pixels = std::min(kwargs.size("min_pixels", limits.min_pixels), max_pixels);
    return smart_resize(height, image_width, side, {min_pixels, max_pixels}, kMaxTokens);
  };
  vision.add_patch = [positions = PositionEmbeddings(config, *weights, width), head_dim = heads.head_dim,
                      theta = config.child("rope_parameters").positive("rope_theta", 1e4),
                      mean = per_channel(files.processor, "image_mean"),
                      stddev = image_std(files.processor)](std::span<const uint8_t> rgb, int row, int column,
                                                           Grid patches, std::vector<float>& out) {
    for (size_t i = 0; i < rgb.size(); ++i)
      out.push_back(static_cast<float>((rgb[i] / 255.0 - mean[i % kChannels]) / stddev[i % kChannels]));
    positions.add(row, column, patches, out);
    append_2d_rope_cos_sin(row, column, head_dim, theta, out);
  };
  return std::make_shared<Vision>(std::move(vision));
}

}  // namespace

std::shared_ptr<const Vision> load_qwen3_5_vision_tower(const VisionCheckpoint& files) {
  return load_tower(files, {});
}

std::shared_ptr<const Vision> load_qwen3_vl_vision_tower(const VisionCheckpoint& files) {
  constexpr std::string_view kKey = "deepstack_visual_indexes";
  const Config config = files.root.child("vision_config");
  return load_tower(files, config.has(kKey) ? config.numbers(kKey) : std::vector<double>{8, 16, 24});
}

}  // namespace sluice::models
