// A whole file, mapped read-only.
#pragma once

#include <ctime>
#include <filesystem>
#include <optional>
#include <span>

#include "checkpoint/bus_error_guard.h"
#include "graph/tensor.h"

namespace sluice::checkpoint {

class MappedFile final : public Storage {
 public:
  explicit MappedFile(const std::filesystem::path& file);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() override;

  const std::filesystem::path& path() const { return path_; }
  std::span<const std::byte> bytes() const { return {data_, size_}; }
  void release(const std::byte* data, size_t bytes) const override;
  // A file that was renamed, deleted or replaced by another is unchanged, since the mapping keeps it.
  void check_unchanged() const override;

 private:
  std::filesystem::path path_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  int descriptor_ = -1;
  timespec modified_{};
  std::optional<BusErrorGuard> guard_;
};

}  // namespace sluice::checkpoint
