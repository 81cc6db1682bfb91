// What a graph reads for each position: a token, or input embeddings.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace sluice {

using Token = int32_t;

// Input embeddings for consecutive positions of a prompt, such as those of an image or of a window of audio.
struct InputEmbeds {
  int position = 0;
  int rows = 0;
  int width = 0;
  std::shared_ptr<const std::vector<float>> values;  // [rows, width]
  int grid_columns = 0;                              // if the rows are a grid, in row-major order
  bool bidirectional = false;  // its rows attend to each other, so no prefill chunk may end among them

  int end() const { return position + rows; }
};

// The embeddings that cover `position`, or null.
inline const InputEmbeds* embeds_at(std::span<const InputEmbeds> inputs_embeds, int position) {
  for (const InputEmbeds& embeds : inputs_embeds) {
    if (position >= embeds.position && position < embeds.end()) return &embeds;
  }
  return nullptr;
}

}  // namespace sluice
