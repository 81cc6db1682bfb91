#include "backends/ggml/weights.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <span>

namespace sluice::ggml {
namespace {

constexpr size_t kTensorsPerNode = 9;  // the experts' three stacks
constexpr size_t kWorkItemBytes = size_t{16} << 20;

bool can_multiply(const Device& device, ggml_type type, int columns, int rows, bool has_experts) {
  const Owned<ggml_context> owned = new_context(8);
  ggml_context* context = owned.get();
  ggml_tensor* matrix = ggml_new_tensor_4d(context, type, columns, rows, has_experts ? 2 : 1, 1);
  ggml_tensor* x = ggml_new_tensor_4d(context, GGML_TYPE_F32, columns, 1, 1, 1);
  ggml_tensor* chosen = ggml_new_tensor_4d(context, GGML_TYPE_I32, 1, 1, 1, 1);
  return device.supports(has_experts ? ggml_mul_mat_id(context, matrix, x, chosen)
                                     : ggml_mul_mat(context, matrix, x));
}

std::string joined(const std::set<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

}  // namespace

Weights::Weights(const Graph& graph, const Placement& placement, const Options& options)
    : graph_(graph), placement_(placement), options_(options) {
  for (size_t device = 0; device < placement.devices.size(); ++device)
    contexts_.push_back(new_context(kTensorsPerNode * graph.nodes().size()));
}

// Quantizes as the CPU backend does: routers are left alone, and the lm_head keeps 8 bits.
MatrixPtr Weights::prepared(int node, MatrixPtr source) const {
  if (options_.precision.quantization_bits != 0 && source->encoding().is_plain()) {
    const std::span later = std::span(graph_.nodes()).subspan(node + 1);
    const bool is_router = std::ranges::any_of(later, [&](const Node& user) {
      return std::holds_alternative<op::TopKRouter>(user.op) && user.inputs[0].node == node;
    });
    const bool is_lm_head = std::ranges::none_of(
        later, [](const Node& next) { return std::holds_alternative<op::Linear>(next.op); });
    if (!is_router) source = quantized(source, is_lm_head ? 8 : options_.precision.quantization_bits);
  }
  return options_.precision.float32 ? widened(source) : source;
}

template <typename T>
ggml_tensor* Weights::constant(int node, ggml_type type, const std::vector<T>& values, int64_t columns) {
  ggml_tensor* tensor = ggml_new_tensor_4d(context(placement_.of_node[node]), type, columns,
                                           std::ssize(values) / columns, 1, 1);
  const std::span bytes = std::as_bytes(std::span(values));
  unwritten_.emplace_back(tensor, std::vector(bytes.begin(), bytes.end()));
  return tensor;
}

const Stack& Weights::stack(Key key, const std::function<std::vector<const Projection*>()>& parts) {
  const auto [place, is_new] = stacks_.try_emplace(key);
  Entry& entry = place->second;
  if (!is_new) return entry.stack;

  const int node = key.first;
  const std::vector<const Projection*> projections = parts();
  const int rows = projections.front()->weight->rows();
  const int columns = projections.front()->weight->columns();
  const auto count = std::ssize(projections);
  std::vector<float> biases;
  for (const Projection* projection : projections) {
    if (!projection->bias.empty()) {
      biases.resize(count * rows);
      std::ranges::copy(projection->bias, biases.begin() + std::ssize(entry.sources) * rows);
    }
    entry.sources.push_back(prepared(node, projection->weight));
  }

  // Experts share a tensor, so where their encodings differ, none keeps its codes.
  const Encoding& encoding = entry.sources.front()->encoding();
  const bool are_alike =
      std::ranges::all_of(entry.sources, [&](const MatrixPtr& one) { return one->encoding() == encoding; });
  const Device& device = placement_.devices[placement_.of_node[node]];
  const bool has_experts = std::holds_alternative<op::Experts>(graph_.nodes()[node].op);
  const std::vector<Format> formats = formats_for(encoding, columns);
  entry.format = *std::find_if(formats.begin(), formats.end() - 1, [&](const Format& format) {
    return (are_alike || !format.keeps_codes) &&
           can_multiply(device, format.type, columns, rows, has_experts);
  });

  ggml_context* owner = context(placement_.of_node[node]);
  entry.stack.matrices = ggml_new_tensor_4d(owner, entry.format.type, columns, rows, count, 1);
  if (entry.format.row_scales)
    entry.stack.row_scales = ggml_new_tensor_4d(owner, GGML_TYPE_F32, rows, count, 1, 1);
  if (!biases.empty()) entry.stack.biases = constant(node, GGML_TYPE_F32, biases, rows);
  return entry.stack;
}

ggml_tensor* Weights::floats(Key key, const std::function<std::vector<float>()>& values) {
  ggml_tensor*& tensor = vectors_[key];
  if (tensor == nullptr) {
    const std::vector<float> made = values();
    tensor = constant(key.first, GGML_TYPE_F32, made, std::ssize(made));
  }
  return tensor;
}

ggml_tensor* Weights::indices(Key key, const std::vector<int>& values) {
  ggml_tensor*& tensor = vectors_[key];
  if (tensor == nullptr) tensor = constant(key.first, GGML_TYPE_I32, values, std::ssize(values));
  return tensor;
}

std::vector<std::string> Weights::notes() const {
  std::set<std::string> kept;
  std::set<std::string> converted;
  for (const auto& [key, entry] : stacks_)
    (entry.format.keeps_codes ? kept : converted).insert(ggml_type_name(entry.format.type));
  std::vector<std::string> notes;
  if (!kept.empty()) notes.push_back("weights are held as " + joined(kept));
  if (!converted.empty())
    notes.push_back("weights in a format that the device lacks are converted to " + joined(converted));
  return notes;
}

void Weights::upload() {
  for (size_t device = 0; device < contexts_.size(); ++device) {
    const auto& buffer =
        buffers_.emplace_back(allocate(contexts_[device].get(), placement_.devices[device], "the weights"));
    if (buffer) ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  }
  for (const auto& [tensor, bytes] : std::exchange(unwritten_, {}))
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
  upload_matrices();
  for (auto& [key, entry] : stacks_) {
    for (const MatrixPtr& source : std::exchange(entry.sources, {})) source->release_rows(0, source->rows());
    const std::vector<float> scales = std::move(entry.row_scales);
    if (std::ranges::all_of(scales, [](float scale) { return scale == 1; })) {
      entry.stack.row_scales = nullptr;
    } else {
      ggml_backend_tensor_set(entry.stack.row_scales, scales.data(), 0, scales.size() * sizeof(float));
    }
  }
}

void Weights::upload_matrices() {
  struct WorkItem {
    Entry* entry;
    size_t matrix;
    int first;
    int rows;
  };
  std::vector<WorkItem> items;
  for (auto& [key, entry] : stacks_) {
    const int rows = entry.sources.front()->rows();
    if (entry.format.row_scales) entry.row_scales.resize(entry.sources.size() * rows);
    const auto step = static_cast<int>(kWorkItemBytes / entry.stack.matrices->nb[1] + 1);
    for (size_t matrix = 0; matrix < entry.sources.size(); ++matrix) {
      for (int first = 0; first < rows; first += step)
        items.push_back({&entry, matrix, first, std::min(step, rows - first)});
    }
  }

  std::mutex device_mutex;
  std::vector<std::vector<uint8_t>> staging(options_.pool->size());
  options_.pool->run_each(static_cast<int>(items.size()), [&](int index, int worker) {
    const auto [entry, matrix, first, rows] = items[index];
    const MatrixPtr& source = entry->sources[matrix];
    ggml_tensor* tensor = entry->stack.matrices;
    const size_t stack_row = matrix * source->rows() + first;
    std::vector<uint8_t>& bytes = staging[worker];
    bytes.resize(rows * tensor->nb[1]);
    RowPacker packer(source, entry->format);
    for (int row = 0; row < rows; ++row) {
      const float scale = packer.pack(first + row, &bytes[row * tensor->nb[1]]);
      if (entry->format.row_scales) entry->row_scales[stack_row + row] = scale;
    }
    source->release_rows(first, rows);
    const std::lock_guard lock(device_mutex);
    ggml_backend_tensor_set(tensor, bytes.data(), stack_row * tensor->nb[1], bytes.size());
  });
}

}  // namespace sluice::ggml
