// Which keys a row attends to.
#pragma once

#include <optional>

#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

// Both ends are included. Over the rows of a sequence, neither ever descends.
struct KvRange {
  int first = 0;
  int last = 0;
};

// The keys of any of the three attention ops. They are numbered by position, except with SparseAttention,
// which lists them anew for each row: its window, then the chosen entries, then the incomplete block.
class KeySelection {
 public:
  KeySelection(const Node& node, const Operands& operands, const CacheStore& cache);

  const op::Attention& attention() const { return attention_; }
  // Whether the rows of a sequence give the same number to the same key.
  bool is_by_position() const { return !is_sparse_; }

  KvRange range(const Row& row, int index) const;
  // Of a gathered cache: the entries of the keys from `first` on. A key outside `valid`, which will be
  // masked, gets the nearest one's entry, since any other might not exist.
  void list_entries(const Row& row, int index, int head, KvRange valid, int first,
                    std::span<const uint8_t*> entries) const;

 private:
  struct SparseCounts {
    int window;
    int chosen;
    int rest;
  };

  SparseCounts sparse_counts(const Row& row, int index) const;

  op::Attention attention_;
  const CacheStore& cache_;
  const KvLayerLayout& layer_;
  std::optional<op::MaskedAttention::AttentionMask> mask_;
  int radius_ = 0;
  bool is_sparse_ = false;
  int block_size_ = 1;
  const KvLayerLayout* window_layer_ = nullptr;
  const Buffer* indices_ = nullptr;
  int index_count_ = 0;
};

}  // namespace sluice::cpu
