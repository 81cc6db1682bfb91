// The size of one step, as the benchmarks' command lines give it.
#pragma once

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "executor/model_runner.h"

namespace sluice::bench {

// SEQUENCESxROWS[@DEPTH]: 1x512 is a prefill, and 16x1@128 a decode step of 16 clients. ROWS may be
// 1+4, for a token and a draft of four.
struct Shape {
  explicit Shape(const std::string& text) : name(text) {
    const size_t times = text.find('x');
    const size_t at = text.find('@');
    if (times == std::string::npos)
      throw std::invalid_argument("'" + text + "' is not SEQUENCESxROWS[@DEPTH]");
    sequences = std::stoi(text);
    rows = std::stoi(text.substr(times + 1));
    if (const size_t plus = text.find('+'); plus != std::string::npos)
      rows += draft_rows = std::stoi(text.substr(plus + 1));
    if (at != std::string::npos) depth = std::stoi(text.substr(at + 1));
  }

  std::string name;
  int sequences = 0;
  int rows = 0;
  int draft_rows = 0;  // of those
  int depth = 0;
};

inline int blocks_each(const Shape& shape) { return (shape.depth + shape.rows) / kBlockTokens + 1; }

inline Limits limits_for(const std::vector<Shape>& shapes, const CacheLayout& layout) {
  Limits limits;
  int blocks = 0;
  for (const Shape& shape : shapes) {
    limits.max_batch_tokens = std::max(limits.max_batch_tokens, shape.sequences * shape.rows);
    limits.max_sequences = std::max(limits.max_sequences, shape.sequences);
    limits.max_logit_rows = std::max(limits.max_logit_rows, shape.sequences * (1 + shape.draft_rows));
    blocks = std::max(blocks, shape.sequences * blocks_each(shape));
  }
  limits.state_slots = limits.max_sequences;
  limits.blocks.assign(layout.groups.size(), blocks);
  return limits;
}

// Its tokens are all 0, and each sequence wants the logits of its last row, and of its draft.
inline StepInput step_of(const Shape& shape, const CacheLayout& layout) {
  StepInput step;
  step.tokens.resize(size_t{1} * shape.sequences * shape.rows);
  for (int sequence = 0; sequence < shape.sequences; ++sequence) {
    std::vector<BlockId> table(blocks_each(shape));
    std::iota(table.begin(), table.end(), sequence * blocks_each(shape));
    step.sequences.push_back(
        {sequence * shape.rows, shape.rows, shape.depth, {layout.groups.size(), table}, sequence});
    if (layout.state_bytes > 0) step.sequences.back().draft_rows = shape.draft_rows;
    for (int back = shape.draft_rows; back >= 0; --back)
      step.logit_rows.push_back((sequence + 1) * shape.rows - 1 - back);
  }
  return step;
}

}  // namespace sluice::bench
