// An image encoder: from pixels to the rows that stand for them in a prompt.
#pragma once

#include <functional>
#include <span>
#include <stdexcept>

#include "graph/graph.h"
#include "graph/inputs.h"

namespace sluice::models {

// The checkpoint's image encoder cannot be read, though its text model may be sound.
class BadTower : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An image's size in tokens.
struct Grid {
  int rows = 0;
  int columns = 0;

  int cells() const { return rows * columns; }
};

// A token is a square of `merge` by `merge` patches.
struct Vision {
  Graph encoder;  // is given a row for each patch, token by token
  Graph merger;   // is given each token's rows of the encoder side by side
  int patch = 0;  // pixels on a side
  int merge = 0;
  int max_tokens = 0;  // of one image

  // An image is `open`, then `placeholder` for each cell, then `close`.
  Token open = 0;
  Token placeholder = 0;
  Token close = 0;
  Token filler = 0;            // as in engine::Media
  bool bidirectional = false;  // as in InputEmbeds

  // What an image is resized to. It has from 1 to `max_tokens` cells.
  std::function<Grid(int height, int width)> grid_for;
  // Appends the encoder's input for one patch. `rgb` has its pixels, row by row, and `patches` counts
  // patches.
  std::function<void(std::span<const uint8_t> rgb, int row, int column, Grid patches,
                     std::vector<float>& out)>
      add_patch;
};

// The encoder's input for an image that has been resized to `grid`.
std::vector<float> patch_rows(const Vision& vision, std::span<const uint8_t> rgb, Grid grid);

}  // namespace sluice::models
