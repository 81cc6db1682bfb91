// A vision tower: from pixels to the input embeddings that replace an image's placeholder tokens.
#pragma once

#include <functional>
#include <span>
#include <stdexcept>

#include "graph/graph.h"
#include "graph/inputs.h"

namespace sluice::models {

class Config;

// The checkpoint's vision tower cannot be loaded, though its text model may still work.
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

// One image token covers a square of patches, which the merger (the multimodal projector) combines.
struct Vision {
  Graph encoder;  // takes one input row per patch, grouped by image token
  Graph merger;   // takes the encoder's outputs for one image token, concatenated
  int patch = 0;  // pixels on a side
  int merge = 0;
  int max_tokens = 0;  // of one image

  // In a prompt, an image is the start token, a placeholder for each cell of its grid, and the end token.
  Token open = 0;
  Token placeholder = 0;
  Token close = 0;
  Token placeholder_token = 0;  // replaces placeholders in embedding lookups
  bool bidirectional = false;   // as in InputEmbeds

  // The grid that an image is resized to. It has from 1 to `max_tokens` cells.
  std::function<Grid(int height, int width)> grid_for;
  // Likewise under a request's mm_processor_kwargs, though with no regard to `max_tokens`. Null if the family
  // has no such settings. Throws std::runtime_error for a bad one.
  std::function<Grid(int height, int width, const Config& kwargs)> grid_with_kwargs;
  // Appends the encoder's input for one patch. `rgb` has its pixels, row by row, and `patches` is the image's
  // size in patches.
  std::function<void(std::span<const uint8_t> rgb, int row, int column, Grid patches,
                     std::vector<float>& out)>
      add_patch;
};

// The encoder's input for an image that has been resized to `grid`.
std::vector<float> patch_rows(const Vision& vision, std::span<const uint8_t> rgb, Grid grid);

}  // namespace sluice::models
