// A graph compiled for ggml's devices.
#include <algorithm>
#include <map>
#include <optional>
#include <string>

#include "backends/ggml/lowering.h"
#include "executor/host_model_runner.h"
#include "executor/step_validator.h"

namespace sluice::ggml {
namespace {

Owned<ggml_backend> start_backend(const Device& device, int threads) {
  Owned<ggml_backend> backend(ggml_backend_dev_init(device.handle, nullptr));
  if (!backend) throw std::runtime_error("ggml cannot start the device " + device.info.name);
  void* set_threads = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device.handle),
                                                        "ggml_backend_set_n_threads");
  if (set_threads != nullptr)
    reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(backend.get(), threads);
  return backend;
}

class GgmlModelRunner final : public HostModelRunner {
 public:
  GgmlModelRunner(const Graph& graph, const Limits& limits, const Options& options)
      : HostModelRunner(options.pool),
        limits_(limits),
        model_(graph, limits, options),
        validator_(graph, model_.cache.layout(), limits),
        micro_batch_limits_(micro_batch_limits(model_)),
        context_(new_context(most_tensors(graph))) {
    const std::vector<Shape> shapes = largest_shapes(limits, micro_batch_limits_);
    int most_nodes = 0;
    for (const Shape& shape : shapes) {
      const Step step = lower(model_, shape, context_.get());
      require_support(model_, step);
      most_nodes = std::max(most_nodes, ggml_graph_n_nodes(step.graph));
    }
    // The scheduler counts weights and inputs too.
    start_scheduler(2 * most_nodes + GGML_DEFAULT_GRAPH_SIZE);
    model_.weights.upload();
    model_.cache.allocate();
    for (const Shape& shape : shapes) {
      if (!ggml_backend_sched_reserve(scheduler_.get(), placed_step(shape).graph)) throw_no_room();
    }
  }

  int vocab_size() const override { return model_.graph.nodes().back().width; }
  const CacheLayout& cache_layout() const override { return model_.cache.layout(); }
  const Limits& limits() const override { return limits_; }

  void read_block(int group, BlockId block, std::span<std::byte> out) const override {
    model_.cache.read(group, validator_.checked_block(group, block, out.size()), out);
  }
  void write_block(int group, BlockId block, std::span<const std::byte> in) override {
    model_.cache.write(group, validator_.checked_block(group, block, in.size()), in);
  }
  void copy_block(int group, BlockId from, BlockId to) override {
    model_.cache.copy(group, validator_.checked_block(group, from), validator_.checked_block(group, to));
  }
  void read_state(StateSlot slot, std::span<std::byte> out) const override {
    model_.cache.read(model_.cache.state_pool(), validator_.checked_slot(slot, out.size()), out);
  }
  void write_state(StateSlot slot, std::span<const std::byte> in) override {
    model_.cache.write(model_.cache.state_pool(), validator_.checked_slot(slot, in.size()), in);
  }
  void copy_state(StateSlot from, StateSlot to) override {
    model_.cache.copy(model_.cache.state_pool(), validator_.checked_slot(from), validator_.checked_slot(to));
  }

 private:
  std::span<float> execute(const StepInput& batch) override {
    validator_.check(batch);
    logit_rows_ = batch.logit_rows.size();
    logit_indices_.clear();
    for (const MicroBatch& micro_batch : plan_micro_batches(batch, micro_batch_limits_)) {
      // Named outputs stay on the device until they are read, or another micro-batch would overwrite them.
      if (!logit_indices_.empty()) {
        for (const auto& [name, tensor] : step_->outputs) download(tensor, outputs_[name]);
        logit_indices_.clear();
      }
      run_micro_batch(batch, micro_batch);
    }
    return std::span(logits_).first(logit_rows_ * vocab_size());
  }

  std::span<const float> extra_output(std::string_view name) override {
    const auto found = model_.graph.outputs().find(name);
    if (found == model_.graph.outputs().end()) return HostModelRunner::extra_output(name);
    std::vector<float>& values = outputs_[found->first];
    if (!logit_indices_.empty()) download(step_->outputs.at(found->first), values);
    return std::span(values).first(logit_rows_ * found->second.width);
  }

  [[noreturn]] static void throw_no_room() {
    throw std::runtime_error(
        "the device has no room for a step's activations; lower --gpu-memory-utilization or "
        "--max-num-batched-tokens");
  }

  // ggml's scheduler wants its CPU device last, whether or not that is given any node.
  void start_scheduler(size_t graph_size) {
    std::vector<ggml_backend_t> order;
    for (const Device& device : model_.placement.devices) {
      backends_.push_back(start_backend(device, pool().size()));
      if (device.info.kind != DeviceInfo::Kind::kCpu) order.push_back(backends_.back().get());
    }
    const std::vector<std::string>& names = model_.options.devices;
    const size_t cpu = std::ranges::find(names, kCpuDeviceName) - names.begin();
    if (cpu == names.size()) backends_.push_back(start_backend(named_device(kCpuDeviceName), 1));
    order.push_back(backends_[cpu].get());
    scheduler_.reset(ggml_backend_sched_new(order.data(), nullptr, static_cast<int>(order.size()), graph_size,
                                            false, false));
  }

  Step placed_step(const Shape& shape) {
    ggml_backend_sched_reset(scheduler_.get());
    Step step = lower(model_, shape, context_.get());
    require_support(model_, step);
    const auto place = [&](ggml_tensor* tensor, int device) {
      ggml_backend_sched_set_tensor_backend(scheduler_.get(), tensor, backends_[device].get());
    };
    for (const Step::Input& input : step.inputs) place(input.tensor, input.device);
    int index = 0;
    for (const auto [node, end] : step.parts) {
      for (; index < end; ++index) place(ggml_graph_node(step.graph, index), model_.placement.of_node[node]);
    }
    return step;
  }

  // A micro-batch of the last one's shape runs the same graph on the same memory, which lets CUDA replay it.
  void run_micro_batch(const StepInput& batch, const MicroBatch& micro_batch) {
    if (!step_ || step_->shape != micro_batch.shape) {
      step_.reset();
      Step step = placed_step(micro_batch.shape);
      if (ggml_graph_n_nodes(step.graph) == 0) return;
      if (!ggml_backend_sched_alloc_graph(scheduler_.get(), step.graph)) throw_no_room();
      step_ = std::move(step);
    }
    for (const Step::Input& input : step_->inputs) {
      const size_t bytes = ggml_nbytes(input.tensor);
      staging_.resize(std::max(staging_.size(), bytes));
      input.fill(batch, micro_batch, staging_.data());
      ggml_backend_tensor_set(input.tensor, staging_.data(), 0, bytes);
    }
    const ggml_status status = ggml_backend_sched_graph_compute(scheduler_.get(), step_->graph);
    if (status != GGML_STATUS_SUCCESS)
      throw std::runtime_error("the device failed a step, with ggml's status " + std::to_string(status));
    logit_indices_ = micro_batch.logit_indices;
    if (!logit_indices_.empty()) download(step_->logits, logits_);
  }

  // Copies the last micro-batch's rows of an output to their places among the batch's. That is one transfer,
  // unless the batch took several micro-batches.
  void download(const ggml_tensor* tensor, std::vector<float>& out) const {
    const size_t width = tensor->ne[0];
    const std::vector<int>& indices = logit_indices_;
    out.resize(std::max(out.size(), logit_rows_ * width));
    for (size_t first = 0, end = 0; first < indices.size(); first = end) {
      for (end = first + 1; end < indices.size() && indices[end] == indices[end - 1] + 1;) ++end;
      ggml_backend_tensor_get(tensor, &out[indices[first] * width], first * width * sizeof(float),
                              (end - first) * width * sizeof(float));
    }
  }

  Limits limits_;
  Model model_;
  StepValidator validator_;
  MicroBatchLimits micro_batch_limits_;
  Owned<ggml_context> context_;
  std::vector<Owned<ggml_backend>>
      backends_;  // for each device, then ggml's CPU device if it is none of them
  Owned<ggml_backend_sched> scheduler_;
  std::optional<Step> step_;
  std::vector<std::byte> staging_;
  size_t logit_rows_ = 0;           // of the last batch
  std::vector<int> logit_indices_;  // of the micro-batch whose outputs are on the device
  std::vector<float> logits_;
  std::map<std::string, std::vector<float>, std::less<>> outputs_;
};

}  // namespace

std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits, const Options& options) {
  return std::make_unique<GgmlModelRunner>(graph, limits, options);
}

}  // namespace sluice::ggml
