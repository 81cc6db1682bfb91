// The codebooks of GGUF's IQ1, IQ2 and IQ3 types.
#pragma once

#include "graph/matrix.h"

namespace sluice::models {

// For IQ1_S and IQ1_M. Values are eight times ggml's and include its shift of 1/8, which bit 11 of the index
// makes negative.
const Codebook& iq1_codebook();
const Codebook& iq2_xxs_codebook();
const Codebook& iq2_xs_codebook();
const Codebook& iq2_s_codebook();
const Codebook& iq3_xxs_codebook();
const Codebook& iq3_s_codebook();

}  // namespace sluice::models
