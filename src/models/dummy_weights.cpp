#include "models/dummy_weights.h"

#include <climits>
#include <functional>
#include <stdexcept>
#include <utility>

#include "models/formats/declared_formats.h"
#include "models/formats/random_weights.h"

namespace sluice::models {
namespace {

int64_t element_count(const std::string& name, const Shape& shape) {
  constexpr int64_t kMostElements = int64_t{1} << 36;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 1 || extent > kMostElements / count || (count > INT_MAX)) {
      throw std::runtime_error("the model's settings give " + name + " the shape " + shape_text(shape) +
                               ", which no model has; correct them");
    }
    count *= extent;
  }
  return count;
}

// Neighbours differ, as the experts that a table gives one token do.
std::vector<int> counting_integers(const std::string& name, const Shape& shape, int limit) {
  std::vector<int> values(element_count(name, shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int>(i % limit);
  return values;
}

class DummyWeights final : public Weights {
 public:
  DummyWeights(const Config& root, const Config& settings, const Renames& renames)
      : formats_(root, settings, renames) {}

  bool is_gguf() const override { return false; }

  // gpt-oss's experts are laid out differently when they are quantized.
  bool has(const std::string& name) const override {
    return name.ends_with("_proj_blocks") && formats_.method() == "mxfp4";
  }

  Tensor tensor(const std::string& name, const Shape& shape) const override {
    element_count(name, shape);
    return tensors_.make(name, formats_.dtype(), shape);
  }

  StoredMatrix matrix(const std::string& module, const Shape& shape) const override {
    const int64_t rows = element_count(module, shape) / shape.back();
    const auto columns = static_cast<int>(shape.back());
    return {random_matrix(static_cast<int>(rows), columns, formats_.encoding(module, columns),
                          std::hash<std::string>()(module))};
  }

  std::vector<MatrixPtr> transposed_experts(const std::string& name, int count, int inputs,
                                            int outputs) const override {
    const MatrixPtr stack = matrix(name, {count, outputs, inputs}).matrix;
    std::vector<MatrixPtr> experts(count);
    for (int i = 0; i < count; ++i) experts[i] = slice_rows(stack, i * outputs, outputs);
    return experts;
  }

  Shape stored_shape(const std::string& /*name*/) const override { return {}; }

  std::vector<int> integers(const std::string& name, const Shape& shape, int limit) const override {
    return counting_integers(name, shape, limit);
  }

  std::vector<std::string> unused() const override { return {}; }

 private:
  DeclaredFormats formats_;
  mutable RandomTensors tensors_;
};

class DummyValues final : public Weights {
 public:
  explicit DummyValues(std::unique_ptr<Weights> stored) : stored_(std::move(stored)) {}

  bool is_gguf() const override { return stored_->is_gguf(); }
  bool has(const std::string& name) const override { return stored_->has(name); }

  Tensor tensor(const std::string& name, const Shape& shape) const override {
    const DType dtype = stored_->tensor(name, shape).dtype;
    return dtype == DType::kI64 ? Tensor{name, dtype, shape} : tensors_.make(name, dtype, shape);
  }

  StoredMatrix matrix(const std::string& module, const Shape& shape) const override {
    return stored_->matrix(module, shape);
  }

  std::vector<MatrixPtr> transposed_experts(const std::string& name, int count, int inputs,
                                            int outputs) const override {
    return stored_->transposed_experts(name, count, inputs, outputs);
  }

  Shape stored_shape(const std::string& name) const override { return stored_->stored_shape(name); }

  std::vector<int> integers(const std::string& name, const Shape& shape, int limit) const override {
    stored_->integers(name, shape, limit);
    return counting_integers(name, shape, limit);
  }

  std::vector<std::string> unused() const override {
    for (const std::string& pattern : skipped()) stored_->skip(pattern);
    return stored_->unused();
  }

 private:
  std::unique_ptr<Weights> stored_;
  mutable RandomTensors tensors_;
};

}  // namespace

std::unique_ptr<Weights> dummy_weights(const Config& root, const Config& settings, const Renames& renames) {
  return std::make_unique<DummyWeights>(root, settings, renames);
}

std::unique_ptr<Weights> with_dummy_values(std::unique_ptr<Weights> stored) {
  return std::make_unique<DummyValues>(std::move(stored));
}

}  // namespace sluice::models
