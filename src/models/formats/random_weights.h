// Random weights that take no memory until a backend copies them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "graph/matrix.h"

namespace sluice::models {

// Its products with a vector of unit variance have about unit variance. Rows are made as they are read.
MatrixPtr random_matrix(int rows, int columns, const Encoding& encoding, uint64_t seed);

// Makes tensors of F32, F16 or BF16. Those of one dimension, such as norms' weights, are near 1.
class RandomTensors {
 public:
  Tensor make(const std::string& name, DType dtype, const std::vector<int64_t>& shape);

 private:
  Tensor large_;  // the largest so far, whose bytes later ones share
};

}  // namespace sluice::models
