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

}  // namespace

Tensors open_safetensors(const std::filesystem::path& file) {
  const auto mapping = std::make_shared<const MappedFile>(file);
  const std::string_view text = header_text(file, mapping->bytes());
  json::error_code error;
  const json::value header = json::parse(text, error);
  if (error || !header.is_object()) throw_damaged(file, "has no valid safetensors header");

  Tensors tensors;
  for (const json::key_value_pair& entry : header.get_object()) {
    if (entry.key() == "__metadata__") continue;
    tensors.emplace(entry.key(), read_entry(file, entry, mapping, sizeof(uint64_t) + text.size()));
  }
  return tensors;
}

std::set<std::string> read_shard_names(const std::filesystem::path& index) {
  json::error_code error;
  const json::value root = json::parse(read_text(index).value_or(""), error);
  const json::value* map = root.is_object() ? root.get_object().if_contains("weight_map") : nullptr;
  if (map == nullptr || !map->is_object() || map->get_object().empty()) {
    throw_damaged(index, "is not JSON with a \"weight_map\"");
  }
  std::set<std::string> names;
  for (const json::key_value_pair& entry : map->get_object()) {
    const json::string* name = entry.value().if_string();
    if (name == nullptr || !is_contained_path(*name)) {
      throw_damaged(index, "places " + quote(entry.key()) + " in no file of its folder");
    }
    names.emplace(*name);
  }
  return names;
}

bool is_contained_path(std::string_view name) {
  const std::filesystem::path path(name);
  return !name.empty() && path.is_relative() &&
         std::ranges::none_of(name, [](unsigned char c) { return c < ' '; }) &&
         std::none_of(path.begin(), path.end(), [](const auto& part) { return part == ".."; });
}

}  // namespace sluice::checkpoint
