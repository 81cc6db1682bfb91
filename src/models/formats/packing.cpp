#include "models/formats/packing.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "graph/numbers.h"

namespace sluice::models {
namespace {

// The length of each of `blocks` blocks that cover `extent`, or 0 if there is none.
int block_length(int extent, int64_t blocks, const Quantization& quantization) {
  if (blocks < 1 || blocks > extent) return 0;
  if (blocks == 1) return extent;
  for (const int size : quantization.block_sizes) {
    if (size > 0 && ceil_div(extent, size) == blocks) return size;
  }
  return extent % blocks == 0 ? static_cast<int>(extent / blocks) : 0;
}

float scale_at(const Tensor& tensor, size_t index) {
  switch (tensor.dtype) {
    case DType::kF32:
      return element<float>(tensor, index);
    case DType::kF16:
      return f16_to_float(element<uint16_t>(tensor, index));
    case DType::kBF16:
      return bf16_to_float(element<uint16_t>(tensor, index));
    default:
      return e8m0_to_float(element<uint8_t>(tensor, index));
  }
}

}  // namespace

void unpack_nibbles(const uint8_t* __restrict bytes, int count, uint8_t* __restrict codes) {
  for (ptrdiff_t i = 0; i < count / 2; ++i) {
    codes[2 * i] = bytes[i] & 15;
    codes[2 * i + 1] = bytes[i] >> 4;
  }
  if (count % 2 != 0) codes[count - 1] = bytes[count / 2] & 15;
}

void release_part(const Tensor& tensor, int rows, int first, int count) {
  const size_t row_bytes = tensor.bytes() / rows;
  if (tensor.storage) tensor.storage->release(tensor.data + first * row_bytes, count * row_bytes);
}

Scales::Scales(const Tensor& tensor, Order order, int rows, int columns, const Quantization& quantization)
    : tensor_(tensor), order_(order) {
  constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16, DType::kF8E8M0, DType::kU8};
  if (std::ranges::find(kTypes, tensor.dtype) == kTypes.end()) {
    throw std::runtime_error("tensor " + tensor.name + " holds scales as " +
                             std::string(dtype_name(tensor.dtype)) +
                             ", which this format does not; use a checkpoint in another format");
  }
  const int64_t first = tensor.shape.empty() ? 1 : tensor.shape.front();
  const int64_t rest = first == 0 ? 0 : static_cast<int64_t>(tensor.elements()) / first;
  const int64_t row_blocks = order == Order::kByRow ? first : rest;
  const int64_t per_row = order == Order::kByRow ? rest : first;
  block_rows_ = block_length(rows, row_blocks, quantization);
  group_size_ = block_length(columns, per_row, quantization);
  if (block_rows_ == 0 || group_size_ == 0) {
    refuse_shape(tensor.name, tensor.shape, "one scale for each block of " + shape_text({rows, columns}));
  }
  if (group_size_ < columns && group_size_ % 16 != 0) {
    throw std::runtime_error("tensor " + tensor.name + " has a scale for every " +
                             std::to_string(group_size_) +
                             " columns; use a checkpoint whose group size is a multiple of 16");
  }
  row_blocks_ = static_cast<int>(row_blocks);
  per_row_ = static_cast<int>(per_row);
}

void Scales::read_row(int row, float* out) const {
  const size_t block = block_of(row);
  for (size_t i = 0, count = per_row_; i < count; ++i) {
    out[i] = scale_at(tensor_, order_ == Order::kByRow ? block * count + i : i * row_blocks_ + block);
  }
}

Encoding integer_encoding(int bits, const Scales& scales, bool zero_points) {
  return {.codes = bits == 4 ? Encoding::Codes::kUint4 : Encoding::Codes::kUint8,
          .zero = 1 << (bits - 1),
          .group_size = scales.group_size(),
          // An offset is a scale times a whole number, which needs more bits than an f16 has.
          .f16_scales = scales.are_f16() && !zero_points,
          .offsets = zero_points};
}

std::vector<int> group_order(const Module& module, const std::string& suffix, int columns, int group_size,
                             const Quantization& quantization) {
  if (!module.find(suffix)) return {};
  const Tensor& tensor = module.part(suffix, {columns}, DType::kI32);
  if (!quantization.has_values) return {};
  std::vector<int32_t> groups(columns);
  std::memcpy(groups.data(), tensor.data, tensor.bytes());
  // compressed-tensors leaves -1 throughout when it did not reorder.
  if (std::ranges::count(groups, -1) == columns) return {};
  std::vector<int> order(columns);
  std::iota(order.begin(), order.end(), 0);
  const bool in_order = std::ranges::is_sorted(groups);
  if (!in_order) std::ranges::sort(order, {}, [&](int column) { return std::pair(groups[column], column); });
  for (int i = 0; i < columns; ++i) {
    if (groups[order[i]] == i / group_size) continue;
    throw std::runtime_error("tensor " + tensor.name + " does not put " + std::to_string(group_size) +
                             " columns in each group; quantize the model again");
  }
  return in_order ? std::vector<int>() : order;
}

void reorder_codes(const std::vector<int>& order, std::vector<uint8_t>& codes) {
  if (order.empty()) return;
  thread_local std::vector<uint8_t> stored;
  stored = codes;
  const uint8_t* from = stored.data();
  std::ranges::transform(order, codes.begin(), [from](int column) { return from[column]; });
}

}  // namespace sluice::models
