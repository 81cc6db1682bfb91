// Writes GGUF files, valid or corrupt.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

namespace sluice {

template <typename Number>
std::string raw_bytes(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

class GgufWriter {
 public:
  static constexpr uint32_t kF32 = 0;
  static constexpr uint32_t kQ8 = 8;

  GgufWriter& number(const std::string& key, uint32_t value) { return add(key, 4, raw_bytes(value)); }
  GgufWriter& text(const std::string& key, const std::string& value) { return add(key, 8, counted(value)); }

  GgufWriter& numbers(const std::string& key, const std::vector<int32_t>& values) {
    std::string bytes = raw_bytes<uint32_t>(5) + raw_bytes<uint64_t>(values.size());
    for (const int32_t value : values) bytes += raw_bytes(value);
    return add(key, 9, bytes);
  }

  GgufWriter& texts(const std::string& key, const std::vector<std::string>& values) {
    std::string bytes = raw_bytes<uint32_t>(8) + raw_bytes<uint64_t>(values.size());
    for (const std::string& value : values) bytes += counted(value);
    return add(key, 9, bytes);
  }

  // `bytes` is a value of the numbered `type`, as the file has it.
  GgufWriter& add(const std::string& key, uint32_t type, const std::string& bytes) {
    values_ += counted(key) + raw_bytes(type) + bytes;
    ++value_count_;
    return *this;
  }

  // `shape` has the slowest dimension first.
  GgufWriter& tensor(const std::string& name, const std::vector<uint64_t>& shape, uint32_t type,
                     const std::string& bytes, std::optional<uint64_t> stated_offset = std::nullopt) {
    entries_ += counted(name) + raw_bytes<uint32_t>(shape.size());
    for (auto extent = shape.rbegin(); extent != shape.rend(); ++extent) entries_ += raw_bytes(*extent);
    data_ = padded(data_);
    entries_ += raw_bytes(type) + raw_bytes<uint64_t>(stated_offset.value_or(data_.size()));
    data_ += bytes;
    ++tensor_count_;
    return *this;
  }

  std::string header() const {
    return "GGUF" + raw_bytes<uint32_t>(3) + raw_bytes(tensor_count_) + raw_bytes(value_count_) + values_ +
           entries_;
  }

  std::string bytes() const { return padded(header()) + data_; }

 private:
  static std::string counted(const std::string& text) { return raw_bytes<uint64_t>(text.size()) + text; }
  static std::string padded(const std::string& bytes) {
    return bytes + std::string(-bytes.size() % 32, '\0');
  }

  uint64_t tensor_count_ = 0;
  uint64_t value_count_ = 0;
  std::string values_;
  std::string entries_;
  std::string data_;
};

inline std::filesystem::path write_file(const std::filesystem::path& file, const std::string& bytes) {
  std::ofstream(file, std::ios::binary) << bytes;
  return file;
}

}  // namespace sluice
