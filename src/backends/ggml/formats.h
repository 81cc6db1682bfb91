// Puts rows of any Encoding into ggml's types.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/ggml/library.h"
#include "graph/matrix.h"

namespace sluice::ggml {

struct Format {
  ggml_type type = GGML_TYPE_F32;
  // The codes carry over, though a scale or offset may be rounded to f16. Otherwise the weights are decoded,
  // and rounded afresh.
  bool keeps_codes = false;
  bool row_scales = false;  // the type has no place for them, so they multiply the product
};

// The formats that can hold such a matrix, best first. The last is F32.
std::vector<Format> formats_for(const Encoding& encoding, int columns);

// Holds its working memory, so each thread needs its own.
class RowPacker {
 public:
  RowPacker(const MatrixPtr& source, const Format& format);

  // Writes ggml_row_size bytes, and returns the row's scale, which is 1 unless Format::row_scales.
  float pack(int row, uint8_t* out);

 private:
  MatrixPtr source_;
  Format format_;
  EncodedRow row_;
};

}  // namespace sluice::ggml
