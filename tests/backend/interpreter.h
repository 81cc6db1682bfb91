// What each op means, in plain loops over doubles.
#pragma once

#include <vector>

#include "executor/step_input.h"
#include "graph/graph.h"

namespace sluice::test {

using Table = std::vector<std::vector<double>>;  // [row][column]

// What a sequence may have beside its tokens.
struct SequenceInputs {
  std::vector<InputEmbeds> inputs_embeds;
  std::vector<LowRank> adapter;
};

// The last node's value for one whole sequence. Keys and values are rounded as the cache stores them under
// --dtype float32. A row that only an encoder runs on is left empty.
Table interpret(const Graph& graph, const std::vector<Token>& tokens, bool fp8_cache = false,
                const SequenceInputs& inputs = {});

std::vector<double> matrix_row(const Matrix& matrix, int row);

}  // namespace sluice::test
