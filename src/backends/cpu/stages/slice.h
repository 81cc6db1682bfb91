// A work item's columns, where there are too few rows or heads to occupy the threads.
#pragma once

#include <algorithm>
#include <cstddef>

namespace sluice::cpu {

// Parts `first` to `end` of a row's `parts` equal ones. The default is the whole row.
struct Slice {
  int first = 0;
  int end = 1;
  int parts = 1;

  // Slice `index` of `count`, which are as nearly equal as the parts allow.
  static Slice of(int index, int count, int parts) {
    return {index * parts / count, (index + 1) * parts / count, parts};
  }

  // Of a row of `length` columns, heads or the like, which `parts` divides.
  int start(int length) const { return length / parts * first; }
  int size(int length) const { return length / parts * (end - first); }
};

// Slices are made of runs of this many columns: whole cache lines, and whole quantization blocks.
inline constexpr int kSliceColumns = 32;

// How many parts a row of independent columns has.
constexpr int column_parts(int width) { return width % kSliceColumns == 0 ? width / kSliceColumns : 1; }

// How many work items row-wise work is worth, by the bytes that it reads and writes. One means that the
// caller is done before other threads could be told.
constexpr int useful_items(size_t bytes, int threads) {
  constexpr size_t kLeastJobBytes = size_t{48} << 10;
  constexpr size_t kLeastItemBytes = size_t{8} << 10;
  constexpr size_t kItemsPerThread = 8;
  if (threads == 1 || bytes < kLeastJobBytes) return 1;
  return static_cast<int>(std::min(bytes / kLeastItemBytes, kItemsPerThread * threads));
}

}  // namespace sluice::cpu
