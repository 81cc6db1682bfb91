#include "models/formats/random_weights.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <functional>
#include <span>
#include <system_error>
#include <utility>

#include "graph/numbers.h"

namespace sluice::models {
namespace {

using Codes = Encoding::Codes;

// A tensor larger than this repeats itself.
constexpr size_t kPeriodBytes = size_t{16} << 20;

// SplitMix64.
uint64_t next_random(uint64_t& state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// Eight bytes of which the bits in `random` are drawn, and the others are those of `fixed`.
struct BitPattern {
  uint64_t random = 0;
  uint64_t fixed = 0;

  static BitPattern of_lanes(size_t lane_bytes, uint64_t random, uint64_t fixed) {
    const uint64_t ones = UINT64_MAX / (UINT64_MAX >> (64 - 8 * lane_bytes));
    return {random * ones, fixed * ones};
  }

  void fill(std::span<uint8_t> bytes, uint64_t state) const {
    size_t at = 0;
    for (; at + sizeof state <= bytes.size(); at += sizeof state) {
      const uint64_t word = (next_random(state) & random) | fixed;
      std::memcpy(&bytes[at], &word, sizeof word);
    }
    const uint64_t last = (next_random(state) & random) | fixed;
    if (at < bytes.size()) std::memcpy(&bytes[at], &last, bytes.size() - at);
  }
};

// Floats from `low`, a power of two, to twice that.
BitPattern float_pattern(Codes codes, float low, bool is_signed) {
  const uint64_t sign = is_signed ? 1 : 0;
  if (codes == Codes::kF32)
    return BitPattern::of_lanes(4, sign << 31 | 0x7FFFFF, std::bit_cast<uint32_t>(low));
  if (codes == Codes::kF16) return BitPattern::of_lanes(2, sign << 15 | 0x3FF, float_to_f16(low));
  return BitPattern::of_lanes(2, sign << 15 | 0x7F, float_to_bf16(low));
}

float power_of_two_below(double value) { return static_cast<float>(std::exp2(std::floor(std::log2(value)))); }

class RandomMatrix final : public Matrix {
 public:
  RandomMatrix(int rows, int columns, const Encoding& encoding, uint64_t seed)
      : Matrix(rows, columns, encoding), seed_(seed) {
    const double deviation = 1 / std::sqrt(columns);
    // `spread` is the standard deviation of the codes' values.
    const auto use_bytes = [&](uint64_t random, uint64_t fixed, double spread) {
      codes_ = BitPattern::of_lanes(1, random, fixed);
      scale_ = power_of_two_below(deviation / spread);
    };
    if (encoding.is_plain()) {
      codes_ = float_pattern(encoding.codes, power_of_two_below(deviation), true);
    } else if (encoding.codes == Codes::kE4M3) {
      use_bytes(0x87, 0x38, 1.5);
    } else if (encoding.codes == Codes::kUint8) {
      use_bytes(0xFF, 0, 74);
    } else {
      use_bytes(0x0F, 0, encoding.codes == Codes::kFp4 ? 2.9 : 4.6);
    }
  }

  void read_row(int row, EncodedRow& out) const override {
    uint64_t state = seed_ + row;
    codes_.fill(out.codes, next_random(state));
    std::ranges::fill(out.scales, scale_);
    std::ranges::fill(out.offsets, scale_ / 2);
    const bool is_e4m3 = encoding().sub_block_scales == Encoding::SubBlockScales::kE4M3;
    std::ranges::fill(out.sub_block_scales, is_e4m3 ? float_to_e4m3(1) : 127);  // 1 in either format
  }

  void release_rows(int /*first*/, int /*count*/) const override {}

 private:
  uint64_t seed_;
  BitPattern codes_;
  float scale_ = 1;
};

class HeapBytes final : public Storage {
 public:
  explicit HeapBytes(size_t size) : bytes(size) {}
  void release(const std::byte* /*data*/, size_t /*bytes*/) const override {}

  std::vector<uint8_t> bytes;
};

// One period of pages, mapped again and again. A stack of experts can be tens of gigabytes.
class RepeatedPages final : public Storage {
 public:
  RepeatedPages(size_t size, const BitPattern& pattern)
      : size_((size + kPeriodBytes - 1) / kPeriodBytes * kPeriodBytes) {
    void* start = ::mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) fail(errno);
    data_ = {static_cast<std::byte*>(start), [length = size_](std::byte* data) { ::munmap(data, length); }};
    std::vector<uint8_t> period(kPeriodBytes);
    pattern.fill(period, 0);
    const int file = ::memfd_create("dummy weights", MFD_CLOEXEC);
    bool ok = file >= 0 && ::write(file, period.data(), period.size()) == std::ssize(period);
    for (size_t at = 0; ok && at < size_; at += kPeriodBytes)
      ok = ::mmap(data_.get() + at, kPeriodBytes, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED;
    const int error = errno;
    if (file >= 0) ::close(file);
    if (!ok) fail(error);
  }

  const std::byte* data() const { return data_.get(); }

  // The pages would count as resident once for each place where they have been read.
  void release(const std::byte* data, size_t bytes) const override {
    const size_t begin = (data - data_.get()) / kPeriodBytes * kPeriodBytes;
    ::madvise(data_.get() + begin, data - data_.get() + bytes - begin, MADV_DONTNEED);
  }

 private:
  [[noreturn]] static void fail(int error) {
    throw std::system_error(error, std::generic_category(), "cannot map dummy weights");
  }

  size_t size_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace

MatrixPtr random_matrix(int rows, int columns, const Encoding& encoding, uint64_t seed) {
  return std::make_shared<RandomMatrix>(rows, columns, encoding, seed);
}

Tensor RandomTensors::make(const std::string& name, DType dtype, const std::vector<int64_t>& shape) {
  Tensor tensor{.name = name, .dtype = dtype, .shape = shape};
  const Codes codes = dtype == DType::kF32 ? Codes::kF32 : dtype == DType::kF16 ? Codes::kF16 : Codes::kBF16;
  const bool is_scale = shape.size() == 1 && !name.ends_with("bias");
  const BitPattern pattern = float_pattern(codes, is_scale ? 0.5F : 0x1p-6F, !is_scale);
  constexpr size_t kMostOwnBytes = size_t{1} << 20;
  if (tensor.bytes() <= kMostOwnBytes) {
    const auto storage = std::make_shared<HeapBytes>(tensor.bytes());
    pattern.fill(storage->bytes, std::hash<std::string>()(name));
    tensor.data = reinterpret_cast<const std::byte*>(storage->bytes.data());
    tensor.storage = storage;
    return tensor;
  }
  if (!large_.storage || large_.dtype != dtype || large_.bytes() < tensor.bytes()) {
    const auto pages = std::make_shared<RepeatedPages>(tensor.bytes(), pattern);
    large_ = {name, dtype, shape, pages->data(), pages};
  }
  tensor.data = large_.data;
  tensor.storage = large_.storage;
  return tensor;
}

}  // namespace sluice::models
