// The vision towers of the multimodal families.
#pragma once

#include <cmath>

#include "checkpoint/checkpoint.h"
#include "models/builder.h"
#include "models/dummy_weights.h"
#include "models/formats/formats.h"
#include "models/safetensors_weights.h"
#include "models/vision.h"

namespace sluice::models {

// Several times any published tower's hidden_size. Some buffers made at load are quadratic in it.
inline constexpr int kMaxVisionHiddenSize = 1 << 13;

struct VisionCheckpoint {
  Config root;       // config.json
  Config text;       // its text_config
  Config processor;  // the image processor's settings
  checkpoint::Tensors tensors;
  Quantization quantization;
  bool is_dummy = false;  // there are no tensors, and the tower is made up from its config

  bool has(const std::string& tensor) const { return is_dummy || tensors.contains(tensor); }
  // Publishers seldom quantize a tower, so a dummy one is not.
  std::unique_ptr<Weights> weights(const std::string& prefix) const {
    return is_dummy ? dummy_weights(root, Config("{}", "no quantization"), {})
                    : safetensors_weights(tensors, quantization, prefix);
  }
};

// Each returns null if the checkpoint has no vision weights.
std::shared_ptr<const Vision> load_qwen3_5_vision_tower(const VisionCheckpoint& files);
std::shared_ptr<const Vision> load_qwen3_vl_vision_tower(const VisionCheckpoint& files);
std::shared_ptr<const Vision> load_gemma4_vision_tower(const VisionCheckpoint& files);
std::shared_ptr<const Vision> load_gemma4_unified_vision_tower(const VisionCheckpoint& files);

// Appends a patch's cos and sin for 2-D RoPE: half of the pairs rotate by `first`, and half by `second`.
inline void append_2d_rope_cos_sin(int first, int second, int head_dim, double theta,
                                   std::vector<float>& out) {
  const int pairs = head_dim / 4;
  const size_t start = out.size();
  out.resize(start + head_dim);
  for (int pair = 0; pair < 2 * pairs; ++pair) {
    const double angle =
        (pair < pairs ? first : second) * std::pow(theta, -(pair % pairs) / static_cast<double>(pairs));
    out[start + pair] = static_cast<float>(std::cos(angle));
    out[start + 2 * pairs + pair] = static_cast<float>(std::sin(angle));
  }
}

}  // namespace sluice::models
