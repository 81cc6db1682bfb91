// The parameters of the kernels that keep state for each sequence.
#pragma once

#include "backends/cuda/kernels/step.h"

namespace sluice::cuda {

struct Sequence {
  int first_row;
  int rows;
  int position;
  int state_slot;
  int draft_rows;  // the last of its rows, which must not change the state
  int kept_row;    // where their inputs are kept

  SLUICE_SHARED int confirmed_rows() const { return rows - draft_rows; }
};

// One op's part of every state slot.
struct StateSlots {
  char* data = nullptr;
  int64_t slot_bytes = 0;

  SLUICE_SHARED float* of(const Sequence& sequence) const {
    return reinterpret_cast<float*>(data + sequence.state_slot * slot_bytes);
  }
};

// Copies the draft rows of an op's inputs. The grid is (columns, sequences, inputs).
struct KeepParams {
  static constexpr int kMaxInputs = 3;
  StepList<Sequence> sequences;
  Rows inputs[kMaxInputs];
  Rows kept[kMaxInputs];
  int widths[kMaxInputs] = {};
};
inline constexpr int kKeepThreads = 256;

// The state is the latest (taps - 1) * dilation inputs, oldest first. The grid is (channels, sequences,
// shares of a sequence's rows).
struct ConvParams {
  StepList<Sequence> sequences;
  StateSlots state;
  Rows input;
  Rows output;
  const float* weight = nullptr;  // [taps, channels]
  const float* bias = nullptr;    // may be null
  int channels = 0;
  int taps = 0;
  int dilation = 1;
  ActivationKind activation = ActivationKind::kSilu;
};
inline constexpr int kConvThreads = 128;

// Gated DeltaNet and Mamba-2 are one recurrence over a state S of [value_dim, key_dim] for each head:
//
//   S *= decay;  S += beta * (v - erase * S k) k^T;  y = S q + skip * v
//
// The state's rows are padded to multiples of 4. The grid is (values / kScanColumns, heads, sequences).
struct ScanParams {
  enum class Kind : int { kGatedDelta, kChannelDelta, kSelectiveScan };
  Kind kind = Kind::kGatedDelta;
  StepList<Sequence> sequences;
  StateSlots state;
  Rows input;  // the queries, keys and values of all heads start at the three columns below
  int queries_at = 0;
  int keys_at = 0;
  int values_at = 0;
  Rows time_steps;  // a, or dt
  Rows betas;       // b
  Rows output;
  int key_dim = 0;
  int value_dim = 0;
  int heads_per_key = 0;
  const float* decay_rate = nullptr;
  const float* dt_bias = nullptr;
  const float* skip = nullptr;
  float dt_min = 0;
  float dt_max = 0;
};
inline constexpr int kScanThreads = 64;
inline constexpr int kScanLanes = 8;  // that share one row of the state
inline constexpr int kScanColumns = kScanThreads / kScanLanes;
inline constexpr int kScanKeyDims[] = {128, 256};

// Gated DeltaNet on the tensor cores, in chunks of tokens. The grid is (heads, sequences).
inline constexpr int kDeltaChunk = 16;
inline constexpr int kDeltaMaxDim = 128;
inline constexpr int kDeltaThreads = kDeltaMaxDim / 16 * kWarpSize;  // a warp has 16 rows of S

// Where a head's parts are in its state, in floats. It holds S at the end of the last whole chunk, in the
// order of the lanes that hold it, and then the inputs of the tokens since.
struct DeltaLayout {
  SLUICE_SHARED DeltaLayout(int key_dim, int value_dim)
      : key_columns(round_up(key_dim, 16)), value_columns(round_up(value_dim, 16)) {}

  SLUICE_SHARED int keys_at() const { return key_columns * value_columns; }  // f16, and of unit length
  SLUICE_SHARED int values_at() const { return keys_at() + kDeltaChunk * key_columns / 2; }
  SLUICE_SHARED int gates_at() const { return values_at() + kDeltaChunk * value_columns; }
  SLUICE_SHARED int floats() const { return gates_at() + 2 * kDeltaChunk; }

  int key_columns;
  int value_columns;
};

}  // namespace sluice::cuda
