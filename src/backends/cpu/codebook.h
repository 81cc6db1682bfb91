// Packs weights whose runs are entries of a codebook as those entries' indices: Packing::kCodebook.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/kernels.h"

namespace sluice::cpu {

class CodebookPacker {
 public:
  // The result lasts forever. Any thread may call it.
  static const CodebookPacker& of(const Codebook& codebook);

  explicit CodebookPacker(const Codebook& codebook);
  CodebookPacker(const CodebookPacker&) = delete;
  CodebookPacker& operator=(const CodebookPacker&) = delete;

  const PackedCodebook& packed() const { return packed_; }
  // Writes one output's part of a panel that is `width` outputs wide. Throws std::logic_error for codes that
  // are no entry.
  void pack_row(const uint8_t* codes, int columns, uint8_t* panel, int output, int width) const;

 private:
  struct Slot {
    uint64_t values = 0;
    int index = -1;
  };

  // The slot that has these values, or else the free one where they belong.
  size_t find(uint64_t values) const;

  std::vector<uint32_t> entries_;
  std::vector<Slot> slots_;  // a hash table of the entries
  PackedCodebook packed_;
};

}  // namespace sluice::cpu
