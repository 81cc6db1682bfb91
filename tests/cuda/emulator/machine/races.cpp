#include "emulator/machine/races.h"

#include <algorithm>

#include "emulator/error.h"

namespace sluice::emulator {

void RaceDetector::begin_block() {
  // When the numbers run out, the earlier blocks are forgotten.
  if (block_ == UINT16_MAX) *this = {};
  ++block_;
  has_published_.push_back(false);
  has_fenced_ = has_acquired_ = false;
}

void RaceDetector::atomic() {
  has_acquired_ = true;
  if (has_fenced_) has_published_[block_] = true;
}

void RaceDetector::store(uint64_t address, int bytes) {
  uint16_t* writers = writers_of(address, true);
  check(writers, bytes);
  std::fill_n(writers, bytes, block_);
}

uint16_t* RaceDetector::find(uint64_t page, bool create) {
  if (create) return pages_[page].data();
  const auto found = pages_.find(page);
  return found != pages_.end() ? found->second.data() : nullptr;
}

void RaceDetector::check(const uint16_t* writers, int bytes) const {
  for (int i = 0; i < bytes; ++i) {
    const uint16_t writer = writers[i];
    require(writer == 0 || writer == block_ || (has_acquired_ && has_published_[writer]),
            CUDA_ERROR_LAUNCH_FAILED,
            "a race: another block has written these bytes, and no fence and atomic order the two");
  }
}

}  // namespace sluice::emulator
