// Number formats as checkpoints store them, and a read-only view of one stored array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

enum class DType { kF64, kF32, kF16, kBF16, kF8E4M3, kF8E5M2, kF8E8M0, kI64, kI32, kI16, kI8, kU8, kBool };

size_t dtype_size(DType dtype);
std::string_view dtype_name(DType dtype);  // safetensors' spelling

// Owns the bytes behind tensors, usually as a mapped file.
class Storage {
 public:
  virtual ~Storage() = default;
  // Says that a range has been copied, so its pages need not stay resident. It remains readable. Throws as
  // check_unchanged does.
  virtual void release(const std::byte* data, size_t bytes) const = 0;
  // Throws std::runtime_error if the bytes have changed, so that what was read of them cannot be trusted.
  virtual void check_unchanged() const {}
};

// Row-major, and not necessarily aligned.
struct Tensor {
  std::string name;
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  const std::byte* data = nullptr;
  std::shared_ptr<const Storage> storage;

  size_t elements() const;
  size_t bytes() const { return elements() * dtype_size(dtype); }
};

std::string shape_text(const std::vector<int64_t>& shape);  // "[2, 3]"

}  // namespace sluice
