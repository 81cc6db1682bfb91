// The positions of Qwen's multimodal RoPE, which op::MRope describes.
#pragma once

#include <algorithm>
#include <array>

#include "graph/inputs.h"

namespace sluice {

// By op::MRope::Axis.
inline std::array<int, 3> mrope_positions(std::span<const InputEmbeds> inputs_embeds, int position) {
  int skipped = 0;
  for (const InputEmbeds& embeds : inputs_embeds) {
    if (embeds.grid_columns == 0 || position < embeds.position) continue;
    const int start = embeds.position - skipped;
    const int cell = position - embeds.position;
    if (cell < embeds.rows)
      return {start, start + cell / embeds.grid_columns, start + cell % embeds.grid_columns};
    skipped += embeds.rows - std::max(embeds.grid_columns, embeds.rows / embeds.grid_columns);
  }
  return {position - skipped, position - skipped, position - skipped};
}

}  // namespace sluice
