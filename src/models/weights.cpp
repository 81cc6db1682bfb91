#include "models/weights.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace sluice::models {

std::vector<float> Weights::floats(const std::string& name, const Shape& shape) const {
  const Tensor stored = tensor(name, shape);
  std::vector<float> values = read_floats(stored);
  if (std::ranges::any_of(values, [](float value) { return std::isnan(value); }))
    throw std::runtime_error("tensor " + stored.name +
                             " holds NaN; use a checkpoint whose weights are numbers");
  return values;
}

std::vector<MatrixPtr> Weights::transposed_experts(const std::string& name, int count, int inputs,
                                                   int outputs) const {
  const Tensor stack = tensor(name, {count, inputs, outputs});
  std::vector<MatrixPtr> experts(count);
  for (int i = 0; i < count; ++i) experts[i] = transposed_matrix(stack, i);
  return experts;
}

bool Weights::is_skipped(const std::string& name) const {
  return std::ranges::any_of(skipped_,
                             [&](const std::string& pattern) { return matches_glob(pattern.c_str(), name); });
}

std::string renamed(std::string name, const Renames& renames) {
  for (auto [from, to] : renames) {
    const bool is_anchored = from.starts_with('^');
    if (is_anchored) from.remove_prefix(1);
    const size_t at = name.find(from);
    if (is_anchored ? at == 0 : at != std::string::npos) name.replace(at, from.size(), to);
  }
  return name;
}

bool matches_glob(const char* pattern, const std::string& name) {
  return ::fnmatch(pattern, name.c_str(), 0) == 0;
}

std::vector<int> read_integers(const Tensor& tensor, int limit) {
  if (tensor.dtype != DType::kI32 && tensor.dtype != DType::kI64) {
    throw std::runtime_error("tensor " + tensor.name + " is " + std::string(dtype_name(tensor.dtype)) +
                             " where I32 or I64 is needed; use a checkpoint in another format");
  }
  const size_t size = dtype_size(tensor.dtype);
  std::vector<int> values(tensor.elements());
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t value = 0;  // a negative number reads as a large one
    std::memcpy(&value, tensor.data + i * size, size);
    if (std::cmp_greater_equal(value, limit)) {
      throw std::runtime_error("tensor " + tensor.name + " has a value outside 0 to " +
                               std::to_string(limit - 1) +
                               "; check that the settings and the weights are of one model");
    }
    values[i] = static_cast<int>(value);
  }
  return values;
}

MatrixPtr Weights::unpermuted_matrix(const std::string& module, const Shape& shape) const {
  StoredMatrix stored = matrix(module, shape);
  if (stored.column_order.empty()) return std::move(stored.matrix);
  throw std::runtime_error(
      module +
      " is quantized in activation order, which experts and embeddings do not support; use "
      "a checkpoint made without desc_act");
}

bool same_shape(Shape a, Shape b) {
  std::erase(a, 1);
  std::erase(b, 1);
  return a == b;
}

void require_shape(const std::string& tensor, const Shape& found, const Shape& needed) {
  if (!same_shape(found, needed)) refuse_shape(tensor, found, shape_text(needed));
}

void refuse_shape(const std::string& tensor, const Shape& found, const std::string& needed) {
  throw std::runtime_error("tensor " + tensor + " has the shape " + shape_text(found) +
                           ", but the model's settings call for " + needed +
                           "; check that the settings and the weights are of one model");
}

void refuse_missing(const std::string& tensor) {
  throw std::runtime_error("the checkpoint has no tensor " + tensor +
                           "; check that the settings and the weights are of one model");
}

void rethrow_with_file(const std::filesystem::path& file, const std::runtime_error& error) {
  std::string message = error.what();
  throw std::runtime_error(
      message.insert(std::min(message.rfind("; "), message.size()), " (in " + file.string() + ")"));
}

}  // namespace sluice::models
