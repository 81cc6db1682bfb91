// Reads GGUF files: typed metadata, then tensors in blocks.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/tensor.h"

namespace sluice::checkpoint {

struct GgufType {
  std::string_view name;  // such as "Q4_K"
  int block_weights = 1;
  int block_bytes = 0;
};

struct GgufTensor {
  std::string name;
  GgufType type;
  std::vector<int64_t> shape;  // slowest dimension first, as in safetensors
  const std::byte* data = nullptr;
  std::shared_ptr<const Storage> storage;
};

// One value or an array, decoded when asked for. Asking for the wrong kind throws std::runtime_error.
class GgufValue {
 public:
  enum class Type : uint32_t {
    kU8,
    kI8,
    kU16,
    kI16,
    kU32,
    kI32,
    kF32,
    kBool,
    kText,
    kArray,
    kU64,
    kI64,
    kF64
  };

  GgufValue(std::string label, Type type, bool is_array, size_t count, std::span<const std::byte> bytes);

  bool is_array() const { return is_array_; }
  bool is_text() const { return type_ == Type::kText; }
  bool is_nested() const { return type_ == Type::kArray; }  // such an array can only be skipped
  size_t size() const { return count_; }

  double number() const;  // a flag reads as 0 or 1
  std::string_view text() const;
  std::vector<double> numbers() const;
  std::vector<std::string_view> texts() const;

 private:
  void require(bool array, bool text) const;

  std::string label_;  // the file and key, for errors
  Type type_;
  bool is_array_;
  size_t count_;
  std::span<const std::byte> bytes_;
};

// Metadata views are valid while it lives. Each tensor keeps its file mapped, and may outlive it.
class GgufFile {
 public:
  // Any part of a split model opens them all. Checks every length and extent against the files, and throws
  // std::runtime_error with one line that names the cause and the remedy.
  explicit GgufFile(const std::filesystem::path& file);

  const std::string& name() const { return name_; }  // the first part's path
  const std::map<std::string_view, GgufValue>& metadata() const { return metadata_; }
  const std::map<std::string, GgufTensor, std::less<>>& tensors() const { return tensors_; }

  const GgufValue* find(std::string_view key) const;
  const GgufValue& at(std::string_view key) const;  // throws when absent
  double number(std::string_view key, double fallback) const;
  std::string_view text(std::string_view key, std::string_view fallback) const;

 private:
  void read_part(const std::filesystem::path& file, size_t index);

  std::string name_;
  std::shared_ptr<const Storage> first_part_;
  std::map<std::string_view, GgufValue> metadata_;
  std::map<std::string, GgufTensor, std::less<>> tensors_;
};

// False if the file's header goes on beyond `start`, its first bytes. A damaged one counts as whole.
bool holds_gguf_header(std::span<const std::byte> start);

// For NAME-00002-of-00003.gguf, the three names in order; for any other file, itself.
std::vector<std::filesystem::path> gguf_parts(const std::filesystem::path& file);

}  // namespace sluice::checkpoint
