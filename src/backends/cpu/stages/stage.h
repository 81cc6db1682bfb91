// A compiled graph is a list of stages. Each spreads its work over the threads, and ends before the next
// begins.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "backends/cpu/activations.h"
#include "backends/cpu/cache_store.h"
#include "backends/cpu/kernels.h"
#include "base/thread_pool.h"

namespace sluice::cpu {

// ModelRunner::max_draft_rows. A step of more rows is compute-bound, and gains little from drafts.
inline constexpr int kMaxDraftRows = 32;

struct Row {
  const StepSequence* sequence = nullptr;
  int position = 0;
  Token token = 0;
  int token_row = 0;
};

// What the stages of one runner share.
class Workspace {
 public:
  Workspace(const Kernels& instruction_set, ThreadPool& threads, CacheStore store)
      : kernels(instruction_set), pool(threads), cache(std::move(store)) {}

  // While stages are made: each worker will need this much to itself, or all of them this much together.
  void need_scratch(size_t bytes) { scratch_bytes_ = std::max(scratch_bytes_, round_up(bytes, kCacheLine)); }
  void need_shared(size_t bytes) { shared_bytes_ = std::max(shared_bytes_, round_up(bytes, kCacheLine)); }
  // Returns the offset of this much that is one stage's alone.
  size_t need_kept(size_t bytes) {
    return std::exchange(kept_bytes_, kept_bytes_ + round_up(bytes, kCacheLine));
  }
  size_t bytes() const { return shared_bytes_ + scratch_bytes_ * pool.size() + kept_bytes_; }
  void allocate() { memory_ = Memory(bytes()); }

  // Neither keeps its contents from one stage to the next.
  template <typename T>
  T* scratch(int worker) const {
    return reinterpret_cast<T*>(memory_.data() + shared_bytes_ + worker * scratch_bytes_);
  }
  float* shared() const { return reinterpret_cast<float*>(memory_.data()); }
  // This keeps them from one step to the next.
  uint8_t* kept(size_t offset) const { return memory_.data() + bytes() - kept_bytes_ + offset; }

  const Kernels& kernels;
  ThreadPool& pool;
  CacheStore cache;

 private:
  size_t scratch_bytes_ = 0;
  size_t shared_bytes_ = 0;
  size_t kept_bytes_ = 0;
  Memory memory_;
};

class Stage {
 public:
  virtual ~Stage() = default;
  // `rows` are those of the stage's RowSpace, and never none.
  virtual void run(const StepInput& batch, std::span<const Row> rows) = 0;
  // Advances its state over the rows of DraftRows::take that are no longer drafts.
  virtual void accept_drafts(const StepInput& /*drafts*/) {}
};

// What a node is computed from, and into.
struct Operands {
  std::vector<const Buffer*> inputs;
  const Buffer* output = nullptr;
};

}  // namespace sluice::cpu
