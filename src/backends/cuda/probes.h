// Small graphs with random weights, each of which uses the kernels of one of a model's ops.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "executor/backend.h"

namespace sluice::cuda {

struct Probe {
  std::string name;  // of the op, with all that decides which kernels it takes
  std::function<Graph()> graph;
  std::vector<int> steps;  // the rows of each, all of one sequence whose tokens count from 0
};

// One for each kind of op in the model. Those that others rest on come first.
std::vector<Probe> probes_for(const Graph& model, const Precision& precision);

// Every code occurs, and a product with standard normal inputs is of about unit size.
MatrixPtr random_matrix(int rows, int columns, const Encoding& encoding);

}  // namespace sluice::cuda
