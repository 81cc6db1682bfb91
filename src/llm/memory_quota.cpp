#include "llm/memory_quota.h"

#include "sluice/error.h"

namespace sluice::llm {

void MemoryQuota::check_room(size_t own) const {
  if (*held_ <= limit_ + own) return;
  throw RequestError("", "the queue is full: it holds as much " + subject_ + " as it can",
                     ErrorKind::kOverloaded);
}

std::shared_ptr<void> MemoryQuota::hold(size_t bytes) const {
  *held_ += bytes;
  return {held_.get(), [held = held_, bytes](void* /*same*/) { *held -= bytes; }};
}

}  // namespace sluice::llm
