// A compiled model, as the engine sees it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "graph/batch.h"

namespace sluice {

// What a model keeps for each sequence. It follows from the graph's stateful ops.
struct CacheLayout {
  // Attention layers with one window share a pool: one page holds their keys and values together.
  struct PageGroup {
    int window = 0;  // positions a token sees, itself included; 0 for all
    size_t page_bytes = 0;
  };
  std::vector<PageGroup> groups;
  size_t state_bytes = 0;  // of one slot; 0 when the model has no recurrent layers
};

// The most that a Program will be asked for. Memory is reserved up front but touched only when used.
struct Limits {
  int max_batch_tokens = 0;
  int max_sequences = 0;
  int max_logit_rows = 0;
  int max_context = 0;
  std::vector<int> pages;  // size of each group's pool
  int state_slots = 0;
};

// Used from one thread, the engine's.
class Program {
 public:
  virtual ~Program() = default;

  virtual int vocab_size() const = 0;
  virtual const CacheLayout& cache_layout() const = 0;
  virtual const Limits& limits() const = 0;

  // Writes the batch's keys, values and states to the cache, and returns [logit_rows, vocab_size] logits,
  // which the caller may change and which last until the next call. Allocates nothing.
  virtual std::span<float> run(const Batch& batch) = 0;

  // Raw cache contents, for copying a page or slot to another, or to disk and back.
  virtual void read_page(int group, PageId page, std::span<std::byte> out) const = 0;
  virtual void write_page(int group, PageId page, std::span<const std::byte> in) = 0;
  virtual void copy_page(int group, PageId from, PageId to) = 0;
  virtual void read_state(StateSlot slot, std::span<std::byte> out) const = 0;
  virtual void write_state(StateSlot slot, std::span<const std::byte> in) = 0;
  virtual void copy_state(StateSlot from, StateSlot to) = 0;
};

}  // namespace sluice
