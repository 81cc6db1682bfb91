#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace sluice::checkpoint {

MappedFile::MappedFile(const std::filesystem::path& file) : path_(file) {
  // Opening a pipe would otherwise wait for a writer.
  const int descriptor = ::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status{};
  int error = descriptor < 0 || ::fstat(descriptor, &status) != 0 ? errno : 0;
  if (error == 0 && S_ISDIR(status.st_mode)) error = EISDIR;
  if (error == 0 && status.st_size > 0) {
    size_ = static_cast<size_t>(status.st_size);
    void* mapping = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (mapping == MAP_FAILED) error = errno;
    data_ = static_cast<std::byte*>(mapping);
  }
  if (error == 0 && size_ > 0) {
    descriptor_ = descriptor;
    modified_ = status.st_mtim;
    guard_.emplace(std::span(data_, size_));
  } else if (descriptor >= 0) {
    ::close(descriptor);
  }
  // A pipe has size 0, and would be mistaken for an empty file.
  if (S_ISFIFO(status.st_mode)) throw std::runtime_error(file.string() + " is a pipe; save it as a file");
  if (error != 0) {
    throw std::runtime_error("cannot read " + file.string() + ": " + std::generic_category().message(error) +
                             "; check that it is a file you may read");
  }
}

MappedFile::~MappedFile() {
  if (data_ == nullptr) return;
  guard_.reset();
  ::munmap(data_, size_);
  ::close(descriptor_);
}

// The kernel sets a file's time before it changes its bytes, so a check after a read covers that read.
void MappedFile::check_unchanged() const {
  if (data_ == nullptr) return;
  struct stat status{};
  if (::fstat(descriptor_, &status) == 0 && std::cmp_equal(status.st_size, size_) &&
      status.st_mtim.tv_sec == modified_.tv_sec && status.st_mtim.tv_nsec == modified_.tv_nsec &&
      !guard_->has_faulted())
    return;
  throw std::runtime_error(
      path_.string() +
      " has been overwritten or truncated since the model was loaded; restart to load it "
      "again, and in future replace it by renaming a new file");
}

void MappedFile::release(const std::byte* data, size_t bytes) const {
  check_unchanged();
  if (bytes == 0 || data < data_ || data >= data_ + size_) return;
  // Rounding outward is safe: a dropped page of a read-only mapping is read again when touched.
  const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  const auto offset = static_cast<size_t>(data - data_);
  const size_t begin = offset / page * page;
  const size_t end = offset + std::min(bytes, size_ - offset);
  ::madvise(data_ + begin, end - begin, MADV_DONTNEED);
}

}  // namespace sluice::checkpoint
