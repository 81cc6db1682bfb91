#include "models/vision.h"

#include <algorithm>

namespace sluice::models {

std::vector<float> patch_rows(const Vision& vision, std::span<const uint8_t> rgb, Grid grid) {
  const int merge = vision.merge;
  const Grid patches{grid.rows * merge, grid.columns * merge};
  const size_t line = size_t{3} * vision.patch;
  std::vector<uint8_t> pixels(line * vision.patch);
  std::vector<float> rows;
  for (int index = 0; index < patches.cells(); ++index) {
    const int cell = index / (merge * merge);
    const int row = cell / grid.columns * merge + index / merge % merge;
    const int column = cell % grid.columns * merge + index % merge;
    for (int y = 0; y < vision.patch; ++y)
      std::copy_n(&rgb[((row * vision.patch + y) * patches.columns + column) * line], line,
                  &pixels[y * line]);
    vision.add_patch(pixels, row, column, patches, rows);
    if (index == 0) rows.reserve(rows.size() * patches.cells());
  }
  return rows;
}

}  // namespace sluice::models
