#include "checkpoint/gguf.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "checkpoint/mapped_file.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;
using Type = GgufValue::Type;

constexpr uint32_t kMaxDimensions = 4;
// Far above any model's, and low enough that a damaged count cannot exhaust memory.
constexpr uint64_t kMaxEntries = 1 << 20;
constexpr uint64_t kMaxArrayLength = 1 << 24;
constexpr size_t kMaxNameLength = 65535;  // the format's own limit
constexpr int kMaxNesting = 8;

// Types that cannot be run are here too, so that they can be refused by name.
const std::map<uint32_t, GgufType>& tensor_types() {
  static const std::map<uint32_t, GgufType> types = {
      {0, {"F32", 1, 4}},         {1, {"F16", 1, 2}},         {2, {"Q4_0", 32, 18}},
      {3, {"Q4_1", 32, 20}},      {6, {"Q5_0", 32, 22}},      {7, {"Q5_1", 32, 24}},
      {8, {"Q8_0", 32, 34}},      {9, {"Q8_1", 32, 36}},      {10, {"Q2_K", 256, 84}},
      {11, {"Q3_K", 256, 110}},   {12, {"Q4_K", 256, 144}},   {13, {"Q5_K", 256, 176}},
      {14, {"Q6_K", 256, 210}},   {15, {"Q8_K", 256, 292}},   {16, {"IQ2_XXS", 256, 66}},
      {17, {"IQ2_XS", 256, 74}},  {18, {"IQ3_XXS", 256, 98}}, {19, {"IQ1_S", 256, 50}},
      {20, {"IQ4_NL", 32, 18}},   {21, {"IQ3_S", 256, 110}},  {22, {"IQ2_S", 256, 82}},
      {23, {"IQ4_XS", 256, 136}}, {24, {"I8", 1, 1}},         {25, {"I16", 1, 2}},
      {26, {"I32", 1, 4}},        {27, {"I64", 1, 8}},        {28, {"F64", 1, 8}},
      {29, {"IQ1_M", 256, 56}},   {30, {"BF16", 1, 2}},       {34, {"TQ1_0", 256, 54}},
      {35, {"TQ2_0", 256, 66}},   {39, {"MXFP4", 32, 17}},    {40, {"NVFP4", 64, 36}},
      {41, {"Q1_0", 128, 18}},    {42, {"Q2_0", 64, 18}},     {43, {"F8_E4M3", 1, 1}},
  };
  return types;
}

class TruncatedHeader : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Reads forwards through bytes that may be damaged in any way.
class Cursor {
 public:
  Cursor(std::span<const std::byte> bytes, std::string_view file) : rest_(bytes), file_(file) {}

  std::span<const std::byte> rest() const { return rest_; }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw std::runtime_error(std::string(file_) + " is damaged: " + cause + "; download it again");
  }

  std::span<const std::byte> take(uint64_t count) {
    if (count > rest_.size()) {
      throw TruncatedHeader(std::string(file_) + " is truncated inside its header; download it again");
    }
    const auto taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  template <typename Number>
  Number read() {
    Number value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  uint64_t count(const char* what, uint64_t limit) {
    const auto value = read<uint64_t>();
    if (value > limit) refuse("it claims " + std::to_string(value) + " " + what);
    return value;
  }

  std::string_view text() {
    const auto bytes = take(read<uint64_t>());
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  // Names go into messages, which stay one printable line.
  std::string_view name() {
    const std::string_view name = text();
    if (name.size() > kMaxNameLength ||
        !std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; })) {
      refuse("a name in its header is not text");
    }
    return name;
  }

  double number(Type type) {
    switch (type) {
      case Type::kU8:
      case Type::kBool:
        return read<uint8_t>();
      case Type::kI8:
        return read<int8_t>();
      case Type::kU16:
        return read<uint16_t>();
      case Type::kI16:
        return read<int16_t>();
      case Type::kU32:
        return read<uint32_t>();
      case Type::kI32:
        return read<int32_t>();
      case Type::kF32:
        return read<float>();
      case Type::kU64:
        return static_cast<double>(read<uint64_t>());
      case Type::kI64:
        return static_cast<double>(read<int64_t>());
      case Type::kF64:
        return read<double>();
      default:
        refuse("a value has the unknown type " + std::to_string(static_cast<uint32_t>(type)));
    }
  }

 private:
  std::span<const std::byte> rest_;
  std::string_view file_;
};

void read_signature(Cursor& cursor, const std::string& file) {
  const std::string_view start(reinterpret_cast<const char*>(cursor.rest().data()), cursor.rest().size());
  if (start.starts_with("version https://git-lfs")) {
    throw std::runtime_error(file + " is a Git LFS pointer; run `git lfs pull` in its folder");
  }
  if (!start.starts_with("GGUF")) {
    throw std::runtime_error(file +
                             " is not a GGUF file; give a GGUF file or a folder that holds config.json");
  }
  cursor.take(4);
  const auto version = cursor.read<uint32_t>();
  if (version == 2 || version == 3) return;
  const bool big_endian = version == 2U << 24 || version == 3U << 24;
  throw std::runtime_error(file + " is " +
                           (big_endian ? "big-endian GGUF" : "GGUF version " + std::to_string(version)) +
                           "; use a little-endian file of version 2 or 3");
}

// Skips `count` values of one type, which belong to `key`.
void skip_values(Cursor& cursor, std::string_view key, Type type, uint64_t count, int depth) {
  if (type > Type::kF64) {
    cursor.refuse(std::string(key) + " has the unknown type " + std::to_string(static_cast<uint32_t>(type)));
  }
  if (depth > kMaxNesting) cursor.refuse(std::string(key) + " nests arrays too deeply");
  for (uint64_t i = 0; i < count; ++i) {
    if (type == Type::kText) {
      cursor.text();
    } else if (type == Type::kArray) {
      const auto inner = cursor.read<Type>();
      skip_values(cursor, key, inner, cursor.count("elements in an array", kMaxArrayLength), depth + 1);
    } else if (cursor.number(type) > 1 && type == Type::kBool) {
      cursor.refuse(std::string(key) + " is a flag that is neither 0 nor 1");
    }
  }
}

GgufValue read_value(Cursor& cursor, const std::string& file, std::string_view key) {
  auto type = cursor.read<Type>();
  const bool is_array = type == Type::kArray;
  if (is_array) type = cursor.read<Type>();
  const size_t count = is_array ? cursor.count("elements in an array", kMaxArrayLength) : 1;
  const auto start = cursor.rest();
  skip_values(cursor, key, type, count, 0);
  return {file + ": " + std::string(key), type, is_array, count,
          start.first(start.size() - cursor.rest().size())};
}

struct TensorEntry {
  GgufTensor tensor;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

TensorEntry read_tensor(Cursor& cursor, const std::string& file) {
  GgufTensor tensor{.name = std::string(cursor.name())};
  const auto dimensions = cursor.read<uint32_t>();
  if (dimensions > kMaxDimensions) {
    cursor.refuse("tensor " + tensor.name + " has " + std::to_string(dimensions) + " dimensions");
  }
  int64_t elements = 1;
  for (uint32_t i = 0; i < dimensions; ++i) {
    const auto extent = cursor.read<int64_t>();
    if (extent <= 0 || extent > INT32_MAX || extent > (int64_t{1} << 48) / elements) {
      cursor.refuse("tensor " + tensor.name + " has a dimension of " + std::to_string(extent));
    }
    elements *= extent;
    tensor.shape.insert(tensor.shape.begin(), extent);
  }
  if (dimensions == 0) tensor.shape = {1};  // a scalar
  const auto number = cursor.read<uint32_t>();
  const auto type = tensor_types().find(number);
  if (type == tensor_types().end()) {
    throw std::runtime_error(file + ": tensor " + tensor.name + " has the unknown type " +
                             std::to_string(number) + "; use another quantization, such as Q4_K_M or Q8_0");
  }
  tensor.type = type->second;
  if (tensor.shape.back() % tensor.type.block_weights != 0) {
    cursor.refuse("the rows of tensor " + tensor.name + " are not whole " + std::string(tensor.type.name) +
                  " blocks");
  }
  const uint64_t bytes = elements / tensor.type.block_weights * tensor.type.block_bytes;
  return {std::move(tensor), cursor.read<uint64_t>(), bytes};
}

struct Header {
  std::map<std::string_view, GgufValue> metadata;
  std::vector<TensorEntry> entries;
};

Header read_header(Cursor& cursor, const std::string& file) {
  read_signature(cursor, file);
  const uint64_t tensor_count = cursor.count("tensors", kMaxEntries);
  const uint64_t value_count = cursor.count("settings", kMaxEntries);
  Header header;
  for (uint64_t i = 0; i < value_count; ++i) {
    const std::string_view key = cursor.name();
    if (!header.metadata.emplace(key, read_value(cursor, file, key)).second)
      cursor.refuse("it repeats " + std::string(key));
  }
  while (header.entries.size() < tensor_count) header.entries.push_back(read_tensor(cursor, file));
  return header;
}

size_t read_alignment(const std::map<std::string_view, GgufValue>& metadata, const Cursor& cursor) {
  const auto found = metadata.find("general.alignment");
  const double alignment = found == metadata.end() ? 32 : found->second.number();
  if (!(alignment >= 1 && alignment <= 1 << 30) || alignment != std::floor(alignment) ||
      !std::has_single_bit(static_cast<size_t>(alignment))) {
    cursor.refuse("general.alignment is not a power of two");
  }
  return static_cast<size_t>(alignment);
}

// Overlapping tensors would let a small file demand any amount of memory.
void require_no_overlap(std::vector<TensorEntry>& entries, size_t alignment, const Cursor& cursor) {
  std::ranges::sort(entries, {},
                    [](const TensorEntry& entry) { return std::tie(entry.offset, entry.tensor.name); });
  const TensorEntry* last = nullptr;
  for (const TensorEntry& entry : entries) {
    if (entry.offset % alignment != 0) {
      cursor.refuse("tensor " + entry.tensor.name + " has the offset " + std::to_string(entry.offset) +
                    ", which is no multiple of " + std::to_string(alignment));
    }
    if (last != nullptr && entry.offset - last->offset < last->bytes)
      cursor.refuse("tensors " + last->tensor.name + " and " + entry.tensor.name + " overlap");
    last = &entry;
  }
}

bool is_number(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c >= '0' && c <= '9'; });
}

}  // namespace

GgufValue::GgufValue(std::string label, Type type, bool is_array, size_t count,
                     std::span<const std::byte> bytes)
    : label_(std::move(label)), type_(type), is_array_(is_array), count_(count), bytes_(bytes) {}

void GgufValue::require(bool array, bool text) const {
  if (array == is_array_ && text == is_text() && !is_nested()) return;
  const char* scalar = text ? "text" : "a number";
  const char* list = text ? "a list of texts" : "a list of numbers";
  throw std::runtime_error(label_ + " must be " + (array ? list : scalar) + "; convert the model again");
}

double GgufValue::number() const {
  require(false, false);
  return Cursor(bytes_, label_).number(type_);
}

std::string_view GgufValue::text() const {
  require(false, true);
  return Cursor(bytes_, label_).text();
}

std::vector<double> GgufValue::numbers() const {
  require(true, false);
  Cursor cursor(bytes_, label_);
  std::vector<double> values(count_);
  for (double& value : values) value = cursor.number(type_);
  return values;
}

std::vector<std::string_view> GgufValue::texts() const {
  require(true, true);
  Cursor cursor(bytes_, label_);
  std::vector<std::string_view> values(count_);
  for (std::string_view& value : values) value = cursor.text();
  return values;
}

GgufFile::GgufFile(const fs::path& file) {
  const std::vector<fs::path> parts = gguf_parts(file);
  name_ = parts.front().string();
  for (size_t index = 0; index < parts.size(); ++index) {
    const fs::path& part = parts[index];
    if (parts.size() > 1 && !fs::exists(part)) {
      throw std::runtime_error(part.string() + " is missing; download every part of the model");
    }
    read_part(part, index);
  }
  if (number("split.count", 1) > static_cast<double>(parts.size())) {
    throw std::runtime_error(name_ +
                             " is one part of a split model; keep all parts in one folder, under names "
                             "that end like -00001-of-00002.gguf");
  }
  if (const auto found = static_cast<double>(tensors_.size());
      number("split.tensors.count", found) != found) {
    throw std::runtime_error(name_ + ": split.tensors.count is not the " + std::to_string(tensors_.size()) +
                             " tensors of its parts; download every part from one release");
  }
}

void GgufFile::read_part(const fs::path& file, size_t index) {
  const std::string name = file.string();
  const auto mapping = std::make_shared<MappedFile>(file);
  const auto bytes = mapping->bytes();
  Cursor cursor(bytes, name);
  auto [metadata, entries] = read_header(cursor, name);

  const size_t alignment = read_alignment(metadata, cursor);
  require_no_overlap(entries, alignment, cursor);
  const size_t start = (bytes.size() - cursor.rest().size() + alignment - 1) / alignment * alignment;
  const auto data = bytes.subspan(std::min(start, bytes.size()));
  for (auto& [tensor, offset, length] : entries) {
    if (offset > data.size() || length > data.size() - offset) {
      throw std::runtime_error(name + " is truncated: it ends before tensor " + tensor.name +
                               " does; download it again");
    }
    tensor.data = data.data() + offset;
    tensor.storage = mapping;
    if (!tensors_.emplace(tensor.name, tensor).second) cursor.refuse("it repeats tensor " + tensor.name);
  }
  // The constructor reports a shard opened without the others, from split.count.
  const auto place = metadata.find("split.no");
  if (index > 0 && place != metadata.end() && place->second.number() != static_cast<double>(index)) {
    throw std::runtime_error(name + ": split.no is not the " + std::to_string(index) +
                             " that its name calls for; restore the names of the parts");
  }
  if (first_part_) return;
  first_part_ = mapping;
  metadata_ = std::move(metadata);
}

const GgufValue* GgufFile::find(std::string_view key) const {
  const auto found = metadata_.find(key);
  return found == metadata_.end() ? nullptr : &found->second;
}

const GgufValue& GgufFile::at(std::string_view key) const {
  if (const GgufValue* value = find(key)) return *value;
  throw std::runtime_error(name_ + " has no " + std::string(key) +
                           "; give a GGUF file of a whole language model");
}

double GgufFile::number(std::string_view key, double fallback) const {
  const GgufValue* value = find(key);
  return value ? value->number() : fallback;
}

std::string_view GgufFile::text(std::string_view key, std::string_view fallback) const {
  const GgufValue* value = find(key);
  return value ? value->text() : fallback;
}

bool holds_gguf_header(std::span<const std::byte> start) {
  try {
    Cursor cursor(start, "");
    read_header(cursor, "");
    return true;
  } catch (const std::runtime_error& error) {
    return dynamic_cast<const TruncatedHeader*>(&error) == nullptr;
  }
}

std::vector<fs::path> gguf_parts(const fs::path& file) {
  constexpr size_t kSuffix = std::string_view("-00001-of-00002").size();
  const std::string stem = file.stem().string();
  if (stem.size() < kSuffix) return {file};
  const std::string base = stem.substr(0, stem.size() - kSuffix);
  const std::string suffix = stem.substr(base.size());
  const std::string total = suffix.substr(10);
  if (suffix[0] != '-' || !is_number(suffix.substr(1, 5)) || suffix.substr(6, 4) != "-of-" ||
      !is_number(total) || std::stoi(total) == 0) {
    return {file};
  }
  std::vector<fs::path> parts;
  for (int part = 1; part <= std::stoi(total); ++part) {
    fs::path path = file.parent_path() / base;
    path += "-" + std::to_string(100000 + part).substr(1);
    path += suffix.substr(6);
    parts.push_back(path += file.extension());
  }
  return parts;
}

}  // namespace sluice::checkpoint
