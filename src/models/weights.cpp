#include "models/weights.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace sluice::models {

std::vector<float> Weights::floats(const std::string& name, const Shape& shape) const {
  return read_floats(tensor(name, shape));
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
  throw std::runtime_error(
      "the checkpoint has no tensor " + tensor +
      "; check that the settings and the weights are of one model, or download it again");
}

void rethrow_with_file(const std::filesystem::path& file, const std::runtime_error& error) {
  std::string message = error.what();
  throw std::runtime_error(
      message.insert(std::min(message.rfind("; "), message.size()), " (in " + file.string() + ")"));
}

}  // namespace sluice::models
