// A graph compiled for ggml's devices.
#include <algorithm>
#include <climits>
#include <optional>
#include <string>

#include "backends/ggml/lowering.h"
#include "executor/host_model_runner.h"

namespace sluice::ggml {
namespace {

void require_below(const char* what, int64_t value, int64_t end) {
  if (value < 0 || value >= end) {
    throw std::out_of_range(std::string(what) + " " + std::to_string(value) + " is not from 0 to " +
                            std::to_string(end - 1));
  }
}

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
      : HostModelRunner(std::make_shared<ThreadPool>(1)),
        limits_(limits),
        model_(graph, limits, options),
        pass_limits_(pass_limits(model_)),
        context_(new_context(most_tensors(graph))) {
    for (const Node& node : graph.nodes()) {
      if (const auto* embed = std::get_if<op::Embed>(&node.op)) {
        int& end = embed->by_position ? end_position_ : end_token_;
        end = std::min(end, embed->table->rows());
      }
    }
    const std::vector<Shape> shapes = largest_shapes(limits, pass_limits_);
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

  std::span<float> execute(const StepInput& batch) override {
    check(batch);
    const size_t count = batch.logit_rows.size() * vocab_size();
    logits_.resize(std::max(logits_.size(), count));
    for (const Pass& pass : plan_passes(batch, pass_limits_)) run_pass(batch, pass);
    return std::span(logits_).first(count);
  }

  void read_block(int group, BlockId page, std::span<std::byte> out) const override {
    model_.cache.read(group, checked_page(group, page, out.size()), out);
  }
  void write_block(int group, BlockId page, std::span<const std::byte> in) override {
    model_.cache.write(group, checked_page(group, page, in.size()), in);
  }
  void copy_block(int group, BlockId from, BlockId to) override {
    model_.cache.copy(group, checked_page(group, from), checked_page(group, to));
  }
  void read_state(StateSlot slot, std::span<std::byte> out) const override {
    model_.cache.read(model_.cache.state_pool(), checked_slot(slot, out.size()), out);
  }
  void write_state(StateSlot slot, std::span<const std::byte> in) override {
    model_.cache.write(model_.cache.state_pool(), checked_slot(slot, in.size()), in);
  }
  void copy_state(StateSlot from, StateSlot to) override {
    model_.cache.copy(model_.cache.state_pool(), checked_slot(from), checked_slot(to));
  }

 private:
  [[noreturn]] static void throw_no_room() {
    throw std::runtime_error(
        "the device has no room for a step's activations; lower --gpu-memory-utilization or "
        "--max-num-batched-tokens");
  }

  // ggml's scheduler wants its CPU device last, whether or not that is given any node.
  void start_scheduler(size_t graph_size) {
    std::vector<ggml_backend_t> order;
    for (const Device& device : model_.placement.devices) {
      backends_.push_back(start_backend(device, model_.options.threads));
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

  // A pass of the last one's shape runs the same graph on the same memory, which lets CUDA replay it.
  void run_pass(const StepInput& batch, const Pass& pass) {
    if (!step_ || step_->shape != pass.shape) {
      step_.reset();
      Step step = placed_step(pass.shape);
      if (ggml_graph_n_nodes(step.graph) == 0) return;
      if (!ggml_backend_sched_alloc_graph(scheduler_.get(), step.graph)) throw_no_room();
      step_ = std::move(step);
    }
    for (const Step::Input& input : step_->inputs) {
      const size_t bytes = ggml_nbytes(input.tensor);
      staging_.resize(std::max(staging_.size(), bytes));
      input.fill(batch, pass, staging_.data());
      ggml_backend_tensor_set(input.tensor, staging_.data(), 0, bytes);
    }
    const ggml_status status = ggml_backend_sched_graph_compute(scheduler_.get(), step_->graph);
    if (status != GGML_STATUS_SUCCESS)
      throw std::runtime_error("the device failed a step, with ggml's status " + std::to_string(status));
    fetch_logits(pass.logit_places);
  }

  // In one transfer, unless the batch took several passes.
  void fetch_logits(const std::vector<int>& places) {
    const size_t width = vocab_size();
    for (size_t first = 0, end = 0; first < places.size(); first = end) {
      for (end = first + 1; end < places.size() && places[end] == places[end - 1] + 1;) ++end;
      ggml_backend_tensor_get(step_->logits, &logits_[places[first] * width], first * width * sizeof(float),
                              (end - first) * width * sizeof(float));
    }
  }

  static void check_size(std::optional<size_t> given, size_t needed) {
    if (given.value_or(needed) != needed)
      throw std::length_error(std::to_string(*given) + " bytes were given for " + std::to_string(needed) +
                              " of cache");
  }

  BlockId checked_page(int group, BlockId page, std::optional<size_t> bytes = {}) const {
    require_below("page", page, limits_.blocks.at(group));
    check_size(bytes, cache_layout().groups[group].block_bytes);
    return page;
  }

  StateSlot checked_slot(StateSlot slot, std::optional<size_t> bytes = {}) const {
    require_below("state slot", slot, limits_.state_slots);
    check_size(bytes, cache_layout().state_bytes);
    return slot;
  }

  // A device checks no index, and ggml's CPU device aborts on a bad one.
  void check(const StepInput& batch) const {
    require_below("token count", std::ssize(batch.tokens), limits_.max_batch_tokens + 1);
    require_below("logit row count", std::ssize(batch.logit_rows), limits_.max_logit_rows + 1);
    for (const Token token : batch.tokens) require_below("token", token, end_token_);
    for (const int row : batch.logit_rows) require_below("logit row", row, std::ssize(batch.tokens));
    for (const StepSequence& sequence : batch.sequences) {
      const Run run{&sequence, sequence.first_row, sequence.position, sequence.rows};
      require_below("row", run.batch_row + run.rows - 1, std::ssize(batch.tokens));
      require_below("position", run.position + run.rows - 1, end_position_);
      if (cache_layout().state_bytes > 0) checked_slot(sequence.state_slot);
      for (int group = 0; group < std::ssize(pass_limits_.windows); ++group) {
        const std::span<const BlockId> table = sequence.block_tables.at(group);
        require_below("page table entry", run.end_entry() - 1, std::ssize(table));
        for (int entry = run.first_entry(pass_limits_.windows[group]); entry < run.end_entry(); ++entry)
          checked_page(group, table[entry]);
      }
    }
  }

  Limits limits_;
  int end_token_ = INT_MAX;
  int end_position_ = INT_MAX;
  Model model_;
  PassLimits pass_limits_;
  Owned<ggml_context> context_;
  std::vector<Owned<ggml_backend>>
      backends_;  // for each device, then ggml's CPU device if it is none of them
  Owned<ggml_backend_sched> scheduler_;
  std::optional<Step> step_;
  std::vector<std::byte> staging_;
  std::vector<float> logits_;
};

}  // namespace

std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits, const Options& options) {
  return std::make_unique<GgmlModelRunner>(graph, limits, options);
}

}  // namespace sluice::ggml
