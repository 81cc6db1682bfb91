#include "sluice/request_stream.h"

#include <condition_variable>
#include <mutex>

namespace sluice {

std::vector<RequestOutput>& RequestStream::next() {
  if (finished()) return take();
  std::mutex mutex;
  std::condition_variable changed;
  bool ready = false;
  watch([&] {
    const std::lock_guard lock(mutex);
    ready = true;
    changed.notify_one();
  });
  {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return ready; });
  }
  watch({});
  return take();
}

}  // namespace sluice
