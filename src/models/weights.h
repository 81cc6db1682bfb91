// A checkpoint's tensors, by the names that transformers gives them inside the text model, such as
// "layers.0.mlp.up_proj", whatever the file and the number format.
#pragma once

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/matrix.h"

namespace sluice::models {

using Shape = std::vector<int64_t>;

struct StoredMatrix {
  MatrixPtr matrix;
  std::vector<int> column_order;  // each column's input feature (act-order); empty if not permuted
};

// Each replaces its first text by its second in the names of stored tensors. A leading ^ matches the start.
using Renames = std::vector<std::pair<std::string_view, std::string_view>>;

std::string renamed(std::string name, const Renames& renames);

// Readers throw std::runtime_error for a tensor that is missing or has another shape.
class Weights {
 public:
  virtual ~Weights() = default;

  // Whether llama.cpp's converter wrote these. It reorders or shifts some, which the families undo.
  virtual bool is_gguf() const = 0;
  // `name` is a tensor, or a module that has a matrix.
  virtual bool has(const std::string& name) const = 0;
  // An F32, F16 or BF16 tensor, of exactly that shape.
  virtual Tensor tensor(const std::string& name, const Shape& shape) const = 0;
  // A module's matrix in any format. All dimensions but the last together are its rows.
  virtual StoredMatrix matrix(const std::string& module, const Shape& shape) const = 0;
  // One [outputs, inputs] matrix for each expert of a tensor that is stored as [count, inputs, outputs].
  virtual std::vector<MatrixPtr> transposed_experts(const std::string& name, int count, int inputs,
                                                    int outputs) const;
  // Empty if there is no such tensor, or no checkpoint.
  virtual Shape stored_shape(const std::string& name) const = 0;
  // An I32 or I64 tensor, whose values must be from 0 to `limit` - 1.
  virtual std::vector<int> integers(const std::string& name, const Shape& shape, int limit) const = 0;
  // The stored names of the tensors that have been neither read nor skipped.
  virtual std::vector<std::string> unused() const = 0;

  // Declares that the model does without the tensors that match a glob, such as "layers.*.indexer.*".
  void skip(std::string pattern) const { skipped_.push_back(std::move(pattern)); }
  // Throws for a NaN, which rounding the activations to integers could hide.
  std::vector<float> floats(const std::string& name, const Shape& shape) const;
  // Rejects act-order weights, for ops that cannot permute their input.
  MatrixPtr unpermuted_matrix(const std::string& module, const Shape& shape) const;

 protected:
  const std::vector<std::string>& skipped() const { return skipped_; }
  bool is_skipped(const std::string& name) const;

 private:
  mutable std::vector<std::string> skipped_;
};

bool matches_glob(const char* pattern, const std::string& name);

// For Weights::integers.
std::vector<int> read_integers(const Tensor& tensor, int limit);

// Dimensions of size 1 do not count, since formats disagree about them.
bool same_shape(Shape a, Shape b);
void require_shape(const std::string& tensor, const Shape& found, const Shape& needed);
[[noreturn]] void refuse_shape(const std::string& tensor, const Shape& found, const std::string& needed);
[[noreturn]] void refuse_missing(const std::string& tensor);

// Rethrows `error` with the file's name inserted between its cause and its remedy.
[[noreturn]] void rethrow_with_file(const std::filesystem::path& file, const std::runtime_error& error);

// Calls `read`, and adds the file's name to its errors, which name only the tensor.
template <typename Read>
auto with_file_in_errors(const std::filesystem::path& file, const Read& read) {
  try {
    return read();
  } catch (const std::runtime_error& error) {
    rethrow_with_file(file, error);
  }
}

}  // namespace sluice::models
