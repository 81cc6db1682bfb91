// A whole file, mapped read-only.
#pragma once

#include <filesystem>
#include <span>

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

 private:
  std::filesystem::path path_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace sluice::checkpoint
