// Activation buffers, planned once by liveness analysis.
#pragma once

#include <array>
#include <deque>

#include "backends/cpu/memory.h"

namespace sluice::cpu {

// Which rows a value has: one for each token, or one for each token that wants logits.
enum RowSpace { kTokenRows, kLogitRows };

struct Buffer {
  RowSpace space = kTokenRows;
  size_t stride = 0;  // in bytes
  uint8_t* data = nullptr;

  uint8_t* bytes(int row) const { return data + row * stride; }
  float* floats(int row) const { return reinterpret_cast<float*>(bytes(row)); }
};

// Ops are declared in execution order, with a call to advance() before each. Only buffers of one stride share
// memory, so row r of one can only ever overlap row r of another: threads may take their own rows through
// several ops without waiting for each other.
class Activations {
 public:
  void advance() { ++now_; }

  // A buffer that the current op writes. `in_place` lets it take the memory of one that this op is the
  // last to read.
  const Buffer* define(RowSpace space, size_t stride, bool in_place = false);
  // Says that the current op reads the buffer.
  const Buffer* use(const Buffer* buffer);

  // Gives every buffer its offset, and returns the bytes that they take together.
  size_t plan(std::array<int, 2> max_rows);
  // Gives every buffer its memory.
  void allocate(std::array<int, 2> max_rows);

 private:
  struct Lifetime : Buffer {
    int first_write = 0;
    mutable int last_use = 0;
    bool in_place = false;
    size_t offset = 0;
  };

  std::deque<Lifetime> lifetimes_;
  int now_ = 0;
  Memory memory_;
};

// A stride for rows of this size. It is an odd number of cache lines, so that rows spread over the cache's
// sets.
constexpr size_t padded_stride(size_t row_bytes) {
  return (divide_up(row_bytes, kCacheLine) | 1) * kCacheLine;
}

}  // namespace sluice::cpu
