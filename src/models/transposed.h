// The transpose of a matrix in any encoding.
#pragma once

#include "graph/matrix.h"

namespace sluice::models {

// Scales run along the source's rows, so a quantized source is dequantized to F32. Nothing is read until a
// row is, and then the whole source is held until the last row is released.
MatrixPtr transposed(MatrixPtr source);

}  // namespace sluice::models
