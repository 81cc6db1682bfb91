// GGUF's tensor types.
#pragma once

#include "checkpoint/gguf.h"
#include "graph/matrix.h"

namespace sluice::models {

// These throw std::runtime_error naming a type that they do not take.

// The last dimension is the columns; all the others together are the rows.
MatrixPtr gguf_matrix(const checkpoint::GgufTensor& tensor);
// For F32, F16 and BF16.
Tensor plain_tensor(const checkpoint::GgufTensor& tensor);
// For I32 and I64.
Tensor integer_tensor(const checkpoint::GgufTensor& tensor);

}  // namespace sluice::models
