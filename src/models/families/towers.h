// The image encoders of the families that have one.
#pragma once

#include <cmath>

#include "checkpoint/checkpoint.h"
#include "models/builder.h"
#include "models/formats/formats.h"
#include "models/vision.h"

namespace sluice::models {

// Several times any published encoder's. Some of what is computed at load grows with its square.
inline constexpr int kMaxTowerWidth = 1 << 13;

struct TowerFiles {
  Config whole;      // config.json
  Config text;       // its part for the text model
  Config processor;  // the image processor's settings
  checkpoint::Tensors tensors;
  Quantization quantization;
};

// Each gives null for a checkpoint that was saved without its encoder.
std::shared_ptr<const Vision> qwen3_5_tower(const TowerFiles& files);
std::shared_ptr<const Vision> gemma4_tower(const TowerFiles& files);

// What op::Rope takes for a head of `head_dim`: half of its pairs turn by each of a patch's two positions.
inline void add_axial_angles(int first, int second, int head_dim, double theta, std::vector<float>& out) {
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
