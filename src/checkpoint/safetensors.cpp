#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <cstring>
#include <stdexcept>

#include "checkpoint/mapped_file.h"

namespace sluice::checkpoint {
namespace {

namespace json = boost::json;

static_assert(std::endian::native == std::endian::little, "tensors are read in place");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

[[noreturn]] void throw_damaged(const std::filesystem::path& file, const std::string& cause) {
  throw std::runtime_error(file.string() + " " + cause + "; delete it and download it again");
}

[[noreturn]] void throw_truncated(const std::filesystem::path& file, uint64_t has, uint64_t needs) {
  throw_damaged(file, "is truncated: it has " + std::to_string(has) + " bytes and needs at least " +
                          std::to_string(needs));
}

// Quoted and escaped, so that a name from a file cannot break a message's line.
std::string quote(std::string_view text) { return json::serialize(json::string_view(text.substr(0, 200))); }

std::string_view header_text(const std::filesystem::path& file, std::span<const std::byte> bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (text.starts_with("version https://git-lfs")) {
    throw std::runtime_error(file.string() +
                             " is a Git LFS pointer, not the weights; run `git lfs pull` in its folder");
  }
  uint64_t length = 0;
  if (text.size() < sizeof length) throw_truncated(file, text.size(), sizeof length);
  std::memcpy(&length, text.data(), sizeof length);
  if (length > kMaxHeaderBytes) throw_damaged(file, "is not a safetensors file");
  if (length > text.size() - sizeof length) throw_truncated(file, text.size(), sizeof length + length);
  return text.substr(sizeof length, length);
}

std::optional<std::vector<int64_t>> natural_numbers(const json::value* value) {
  if (value == nullptr || !value->is_array()) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const json::value& item : value->get_array()) {
    if (!item.is_int64() || item.get_int64() < 0) return std::nullopt;
    numbers.push_back(item.get_int64());
  }
  return numbers;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (int i = 0; i <= static_cast<int>(DType::kBool); ++i) {
    if (dtype_name(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::optional<int64_t> checked_bytes(const Tensor& tensor) {
  auto bytes = static_cast<int64_t>(dtype_size(tensor.dtype));
  for (const int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return std::nullopt;
  }
  return bytes;
}

Tensor read_entry(const std::filesystem::path& file, const json::key_value_pair& entry,
                  const std::shared_ptr<const MappedFile>& mapping, size_t data_start) {
  const json::object* fields = entry.value().if_object();
  if (fields == nullptr) throw_damaged(file, "has a malformed entry for " + quote(entry.key()));
  const json::value* type = fields->if_contains("dtype");
  const auto shape = natural_numbers(fields->if_contains("shape"));
  const auto offsets = natural_numbers(fields->if_contains("data_offsets"));
  if (type == nullptr || !type->is_string() || !shape || !offsets || offsets->size() != 2) {
    throw_damaged(file, "has a malformed entry for " + quote(entry.key()));
  }
  // Names go into messages, which stay one printable line.
  if (std::ranges::any_of(entry.key(), [](unsigned char c) { return c < ' '; }))
    throw_damaged(file, "has a control character in the name " + quote(entry.key()));
  const std::optional<DType> dtype = dtype_named(type->get_string());
  if (!dtype) {
    throw std::runtime_error(file.string() + " stores " + quote(entry.key()) + " as " +
                             quote(type->get_string()) +
                             ", a type that is not supported; use another release of this model");
  }

  Tensor tensor{.name = entry.key(), .dtype = *dtype, .shape = *shape, .storage = mapping};
  const int64_t begin = offsets->front();
  const int64_t end = offsets->back();
  if (checked_bytes(tensor) != end - begin) {
    throw_damaged(file, "gives " + quote(entry.key()) + " " + std::to_string(end - begin) +
                            " bytes, which does not fit its shape " + shape_text(*shape));
  }
  const uint64_t needed = data_start + static_cast<uint64_t>(end);
  if (needed > mapping->bytes().size()) throw_truncated(file, mapping->bytes().size(), needed);
  tensor.data = mapping->bytes().data() + data_start + begin;
  return tensor;
}

// Overlapping tensors would let a small file demand any amount of memory.
void require_contiguous(const std::filesystem::path& file, const Tensors& tensors,
                        std::span<const std::byte> data) {
  std::vector<const Tensor*> in_order;
  for (const auto& [name, tensor] : tensors) in_order.push_back(&tensor);
  std::ranges::sort(in_order, {},
                    [](const Tensor* tensor) { return std::pair(tensor->data, tensor->bytes()); });
  size_t end = 0;
  for (const Tensor* tensor : in_order) {
    const auto begin = static_cast<size_t>(tensor->data - data.data());
    if (begin != end) {
      throw_damaged(file, "starts the data_offsets of " + quote(tensor->name) + " at " +
                              std::to_string(begin) + ", but what comes before ends at " +
                              std::to_string(end));
    }
    end += tensor->bytes();
  }
  if (end != data.size())
    throw_damaged(file, "has " + std::to_string(data.size() - end) + " bytes after its last tensor");
}

}  // namespace

uint64_t safetensors_header_bytes(std::string_view start) {
  uint64_t length = 0;
  if (start.size() < sizeof length) return 0;
  std::memcpy(&length, start.data(), sizeof length);
  return length > kMaxHeaderBytes ? 0 : sizeof length + length;
}

Tensors open_safetensors(const std::filesystem::path& file) {
  const auto mapping = std::make_shared<const MappedFile>(file);
  const std::string_view text = header_text(file, mapping->bytes());
  json::error_code error;
  const json::value header = json::parse(text, error);
  if (error || !header.is_object()) throw_damaged(file, "has no valid safetensors header");

  const size_t data_start = sizeof(uint64_t) + text.size();
  Tensors tensors;
  for (const json::key_value_pair& entry : header.get_object()) {
    if (entry.key() == "__metadata__") continue;
    tensors.emplace(entry.key(), read_entry(file, entry, mapping, data_start));
  }
  require_contiguous(file, tensors, mapping->bytes().subspan(data_start));
  return tensors;
}

}  // namespace sluice::checkpoint
