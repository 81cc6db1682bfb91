// What backends and graph passes need to know about an op. This is the only such list.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "graph/ops.h"

namespace sluice {

struct OpInfo {
  // What the op does with the memory that a sequence keeps between steps.
  enum class State {
    kNone,
    kKvWrite,
    kKvRead,
    kConv,       // keeps its latest inputs: vLLM's conv_state
    kRecurrent,  // keeps a matrix for each head: vLLM's ssm_state
    kCarried,    // the caller keeps its last input row, and gives it to the next step
  };

  // How tensor parallelism divides it (graph/sharding.h).
  enum class Sharding {
    kUnsupported,  // a model with this op is refused
    kReplicated,   // every rank computes all of it
    kElementwise,  // a rank computes the columns that it needs, from the same columns of the inputs
    kCustom,       // by heads or by weights, with a rule of its own in graph/sharding.cpp
  };

  // No defaults, so that an entry cannot leave one of these out.
  constexpr OpInfo(std::string_view op_name, State op_state, Sharding op_sharding)
      : name(op_name), state(op_state), sharding(op_sharding) {}

  std::string_view name;  // of its type, for messages
  State state;
  Sharding sharding;
  bool in_place = false;  // its result may overwrite an input of the same width
  // With kConv and kRecurrent, each sequence keeps [state_rows, state_width] floats.
  int64_t state_rows = 0;
  int64_t state_width = 0;

  bool has_state_slot() const { return state == State::kConv || state == State::kRecurrent; }
  // Then it must run for every token, even where no logits are wanted.
  bool writes_state() const {
    return state == State::kKvWrite || state == State::kCarried || has_state_slot();
  }
  // No row of its result depends on another token's, so rows may run in any order or be left out.
  bool is_row_wise() const { return state == State::kNone || state == State::kKvWrite; }
};

OpInfo info(const Op& op);

// The weights that the op multiplies by. They point into `op`.
std::vector<const Projection*> projections_of(const Op& op);

}  // namespace sluice
