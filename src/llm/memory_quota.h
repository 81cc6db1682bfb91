// Bounds the memory that open requests hold of one kind, where a small request can come to hold much.
#pragma once

#include <atomic>
#include <memory>
#include <string>

namespace sluice::llm {

// Any thread may call any method.
class MemoryQuota {
 public:
  // `subject` completes "it holds as much ... as it can".
  MemoryQuota(std::string subject, size_t limit) : subject_(std::move(subject)), limit_(limit) {}

  // Throws RequestError if others hold more than the limit. The caller's `own` bytes do not count, so that a
  // request that is alone always passes.
  void check_room(size_t own = 0) const;
  // They count until the result is released, which may be after this is destroyed.
  std::shared_ptr<void> hold(size_t bytes) const;

 private:
  std::string subject_;
  size_t limit_;
  std::shared_ptr<std::atomic<size_t>> held_ = std::make_shared<std::atomic<size_t>>(0);
};

}  // namespace sluice::llm
