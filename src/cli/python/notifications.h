// How the engine's threads reach Python. They never take the GIL, which could stall a step or deadlock at
// exit: they leave word here, and Python collects it.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace sluice::python {

// The requests that have outputs to take. Any thread may call any method.
class ReadyList {
 public:
  ReadyList();
  ReadyList(const ReadyList&) = delete;
  ReadyList& operator=(const ReadyList&) = delete;
  ~ReadyList();

  // Readable while the list is not empty, for `poll` and asyncio.
  int fileno() const { return descriptor_; }
  void push(int64_t key);
  std::vector<int64_t> take();

 private:
  int descriptor_;
  std::mutex mutex_;
  std::vector<int64_t> keys_;
};

// From now on, log lines wait for `take_log` and do not go to standard error.
void capture_log();
// Each line's level and text.
std::vector<std::pair<std::string, std::string>> take_log();

}  // namespace sluice::python
