#include "cli/python/notifications.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/log.h"

namespace sluice::python {
namespace {

struct CapturedLog {
  std::mutex mutex;
  std::vector<std::pair<std::string, std::string>> lines;
};

CapturedLog& captured_log() {
  static CapturedLog instance;
  return instance;
}

}  // namespace

ReadyList::ReadyList() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

ReadyList::~ReadyList() { close(descriptor_); }

void ReadyList::push(int64_t key) {
  const std::lock_guard lock(mutex_);
  if (keys_.empty()) eventfd_write(descriptor_, 1);
  keys_.push_back(key);
}

std::vector<int64_t> ReadyList::take() {
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  eventfd_read(descriptor_, &count);
  return std::exchange(keys_, {});
}

void capture_log() {
  log::set_handler([&log = captured_log()](std::string_view level, std::string_view line) {
    const std::lock_guard lock(log.mutex);
    log.lines.emplace_back(level, line);
  });
}

std::vector<std::pair<std::string, std::string>> take_log() {
  const std::lock_guard lock(captured_log().mutex);
  return std::exchange(captured_log().lines, {});
}

}  // namespace sluice::python
