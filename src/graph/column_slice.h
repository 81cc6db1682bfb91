// Some of a matrix's columns, in the encoding that it has.
#pragma once

#include "graph/matrix.h"

namespace sluice {

// A slice starts at a multiple of this. Then it separates no columns that share a scale, whether the
// checkpoint has that scale or it is made later, for weights or for activations.
int column_alignment(const Matrix& matrix);

MatrixPtr slice_columns(MatrixPtr source, int first, int count);

}  // namespace sluice
