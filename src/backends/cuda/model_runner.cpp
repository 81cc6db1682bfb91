#include "backends/cuda/model_runner.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "backends/cuda/program.h"
#include "backends/cuda/sampler.h"
#include "base/log.h"
#include "executor/step_validator.h"

namespace sluice::cuda {
namespace {

// Larger steps run long enough to hide their launches.
constexpr int kMaxGraphRows = 512;

// Steps of up to this many rows share a graph.
int graph_rows(int rows) {
  return rows <= 64 ? static_cast<int>(std::bit_ceil<unsigned>(rows)) : round_up(rows, 64);
}

class CudaModelRunner final : public ModelRunner {
 public:
  CudaModelRunner(const Graph& graph, const Limits& limits, RunnerOptions options)
      : limits_(limits),
        has_encoder_(graph.encoder_nodes() > 0),
        survives_faults_(options.survives_faults),
        on_launch_(std::move(options.on_launch)),
        program_(graph, limits, options.precision, infos_of(options.devices)),
        logits_(program_.outputs.find(kMainOutput)->second),
        validator_(graph, program_.cache.whole, limits),
        sampler_(options.pool) {
    for (size_t index = 0; index < options.devices.size(); ++index) {
      const DevicePtr& device = options.devices[index];
      DeviceProgram& program = program_.devices[index];
      const CachePlacement pools = place_pools(program_.cache.parts[index], limits);
      Gpu& gpu = gpus_.emplace_back(Gpu{Stream(device), DeviceBuffer(device, program.weights.bytes()),
                                        DeviceBuffer(device, program.activation_bytes),
                                        DeviceBuffer(device, pools.bytes)});
      gpu.memory = {gpu.weights.address(), gpu.activations.address()};
      for (const size_t offset : pools.offsets) gpu.memory.pools.push_back(gpu.cache.address() + offset);
      gpu.stream.zero(gpu.cache.address(), pools.bytes);
      program.weights.upload(gpu.stream, gpu.weights.address(), *options.pool);
    }
  }

  int vocab_size() const override { return logits_.width; }
  const CacheLayout& cache_layout() const override { return program_.cache.whole; }
  const Limits& limits() const override { return limits_; }

  // It waits for the pass, since the engine times it and takes its end as the deadline of the grammars'
  // masks.
  StepId forward(StepInput input) override {
    current_ = 0;
    validator_.check(input);
    rows_.assign(input, has_encoder_);
    try {
      execute(static_cast<int>(input.sequences.size()));
    } catch (...) {
      if (!survives_faults_) exit_if_faulted();
      throw;
    }
    return current_ = ++last_id_;
  }

  std::future<StepOutput> sample(StepId step, std::span<const SampleRow> rows) override {
    std::promise<StepOutput> ready;
    ready.set_value(sampler_.sample(stream_of(logits_), logits_of(step), rows));
    return ready.get_future();
  }

  std::span<const float> read_output(StepId step, std::string_view name) override {
    const auto found = program_.outputs.find(name);
    if (found == program_.outputs.end())
      throw std::invalid_argument("the model has no output named '" + std::string(name) + "'");
    const DeviceLogits main = logits_of(step);
    if (name != kMainOutput && step != current_) throw std::logic_error("a retained row has logits only");
    const DeviceLogits source = name == kMainOutput ? main : rows_of(found->second);
    std::vector<float>& values = host_outputs_[found->first];
    const size_t stride = source.stride / sizeof(float);
    const size_t width = source.width;
    values.resize(source.rows == 0 ? 0 : (source.rows - 1) * stride + width);
    stream_of(found->second).download(std::as_writable_bytes(std::span(values)), source.address);
    for (int row = 1; row < source.rows; ++row)
      std::memmove(&values[row * width], &values[row * stride], width * sizeof(float));
    return std::span(values).first(source.rows * width);
  }

  StepId retain(StepId step, int row) override {
    const Address source = logits_of(step).row(row);
    const Stream& stream = stream_of(logits_);
    auto free = std::ranges::find(retained_, StepId{0}, &RetainedRow::step);
    if (free == retained_.end())
      free = retained_.insert(free, {0, DeviceBuffer(stream.device(), logits_.view.buffer->stride)});
    stream.copy(free->logits.address(), source, logits_.width * sizeof(float));
    return free->step = ++last_id_;
  }

  void release(StepId retained) noexcept override {
    for (RetainedRow& row : retained_) row.step = row.step == retained ? 0 : row.step;
  }

  void read_block(int group, BlockId block, std::span<std::byte> out) const override {
    read(group, validator_.checked_block(group, block, out.size()), out);
  }
  void write_block(int group, BlockId block, std::span<const std::byte> in) override {
    write(group, validator_.checked_block(group, block, in.size()), in);
  }
  void copy_block(int group, BlockId from, BlockId to) override {
    copy(group, validator_.checked_block(group, from), validator_.checked_block(group, to));
  }
  void read_state(StateSlot slot, std::span<std::byte> out) const override {
    read(state_pool(), validator_.checked_slot(slot, out.size()), out);
  }
  void write_state(StateSlot slot, std::span<const std::byte> in) override {
    write(state_pool(), validator_.checked_slot(slot, in.size()), in);
  }
  void copy_state(StateSlot from, StateSlot to) override {
    copy(state_pool(), validator_.checked_slot(from), validator_.checked_slot(to));
  }

 private:
  struct Gpu {
    Stream stream;
    DeviceBuffer weights;
    DeviceBuffer activations;
    DeviceBuffer cache;
    Staging lists;
    Addresses memory;
  };

  struct RetainedRow {
    StepId step;  // 0 while it is free
    DeviceBuffer logits;
  };

  // A graph for each run of kernels on one device, by the index of its first stage.
  using StepGraphs = std::map<size_t, GraphPtr>;

  void execute(int sequences) {
    upload_lists();
    StepBounds bounds{.sequences = sequences, .is_exact = true};
    for (int space = 0; space < kRowSpaces; ++space)
      bounds.rows[space] = static_cast<int>(rows_.of[space].size());
    const auto [tokens, logits, encoded] = bounds.rows;
    logit_rows_ = logits;
    if (tokens == logits && encoded == 0 && tokens > 0 && tokens <= kMaxGraphRows) {
      run_as_graph(std::min({graph_rows(tokens), limits_.max_batch_tokens, limits_.max_logit_rows}));
    } else {
      run(bounds, nullptr);
    }
    for (const Gpu& gpu : gpus_) gpu.stream.wait();
  }

  // After a kernel's fault every call to the driver fails, until the process ends. So no request could be
  // served.
  void exit_if_faulted() const {
    try {
      for (const Gpu& gpu : gpus_) gpu.stream.wait();
    } catch (const std::runtime_error& error) {
      log::error(std::string(error.what()) + "; the GPU cannot be used again by this process, which ends");
      std::_Exit(EXIT_FAILURE);
    }
  }

  void upload_lists() {
    for (size_t index = 0; index < gpus_.size(); ++index) {
      Gpu& gpu = gpus_[index];
      const std::span<const std::byte> bytes = program_.devices[index].lists.encode(rows_);
      if (bytes.size() > gpu.lists.host().size()) graphs_.clear();
      gpu.lists.reserve(gpu.stream.device(), bytes.size());
      gpu.memory.lists = gpu.lists.address();
      std::ranges::copy(bytes, gpu.lists.host().begin());
      gpu.stream.upload(gpu.memory.lists, gpu.lists.host().first(bytes.size()));
    }
  }

  // The first step of a size is launched directly, which loads its kernels. The second is captured.
  void run_as_graph(int rows) {
    const auto found = graphs_.find(rows);
    run({{rows, rows, 0}, rows}, found != graphs_.end() ? &found->second : nullptr);
    graphs_.try_emplace(rows);
  }

  void run(const StepBounds& bounds, StepGraphs* graphs) {
    const std::vector<Stage>& stages = program_.stages;
    for (size_t first = 0, end = 1; first < stages.size(); first = end++) {
      const Stage& stage = stages[first];
      const Stream& stream = gpus_[stage.device].stream;
      if (first > 0 && stages[first - 1].device != stage.device)
        stream.follow(gpus_[stages[first - 1].device].stream);
      if (!stage.launch) {
        transfer(stage, bounds.rows[stage.space]);
        continue;
      }
      while (end < stages.size() && stages[end].launch && stages[end].device == stage.device) ++end;
      const auto submit = [&] { launch(std::span(stages).subspan(first, end - first), bounds); };
      if (graphs == nullptr) {
        submit();
        continue;
      }
      GraphPtr& graph = (*graphs)[first];
      if (!graph) graph = stream.capture(submit);
      stream.replay(graph);
    }
  }

  void launch(std::span<const Stage> stages, const StepBounds& bounds) const {
    const Gpu& gpu = gpus_[stages.front().device];
    const std::function<void(const KernelCall&)> run_kernel = [&](const KernelCall& call) {
      if (on_launch_) on_launch_(call.kernel);
      gpu.stream.launch(call);
    };
    for (const Stage& stage : stages) {
      if (const int rows = bounds.rows[stage.space]; rows > 0)
        stage.launch({gpu.memory, program_.devices[stage.device].lists, bounds, rows, run_kernel});
    }
  }

  void transfer(const Stage& stage, size_t rows) const {
    if (rows == 0) return;
    gpus_[stage.device].stream.copy_from(*gpus_[stage.source->device].stream.device(),
                                         address_of(*stage.target), address_of(*stage.source),
                                         rows * stage.source->stride);
  }

  Address address_of(const Buffer& buffer) const {
    return gpus_[buffer.device].memory.activations + buffer.offset;
  }
  const Stream& stream_of(const Program::Output& output) const {
    return gpus_[output.view.buffer->device].stream;
  }

  DeviceLogits rows_of(const Program::Output& output) const {
    const Buffer& buffer = *output.view.buffer;
    return {address_of(buffer) + output.view.offset, static_cast<size_t>(buffer.stride), logit_rows_,
            output.width};
  }

  DeviceLogits logits_of(StepId step) const {
    if (step != 0 && step == current_) return rows_of(logits_);
    const auto found = std::ranges::find(retained_, step, &RetainedRow::step);
    if (step == 0 || found == retained_.end())
      throw std::logic_error("the outputs of step " + std::to_string(step) + " are gone");
    return {found->logits.address(), found->logits.size(), 1, logits_.width};
  }

  int state_pool() const { return static_cast<int>(cache_layout().groups.size()); }

  // Calls visit(stream, the pool's address, offset in the whole, bytes) for each device's part of an entry.
  template <typename Visit>
  void for_each_part(int pool, Visit visit) const {
    for (size_t index = 0, offset = 0; index < gpus_.size(); ++index) {
      const CacheLayout& part = program_.cache.parts[index];
      const size_t bytes = pool == state_pool() ? part.state_bytes : part.groups[pool].block_bytes;
      visit(gpus_[index].stream, gpus_[index].memory.pools[pool], std::exchange(offset, offset + bytes),
            bytes);
    }
  }

  void read(int pool, int entry, std::span<std::byte> out) const {
    for_each_part(pool, [&](const Stream& stream, Address base, size_t offset, size_t bytes) {
      stream.download(out.subspan(offset, bytes), base + entry * bytes);
    });
  }

  // The driver has taken its copy of pageable memory by the time that it returns.
  void write(int pool, int entry, std::span<const std::byte> in) const {
    for_each_part(pool, [&](const Stream& stream, Address base, size_t offset, size_t bytes) {
      stream.upload(base + entry * bytes, in.subspan(offset, bytes));
    });
  }

  void copy(int pool, int from, int to) const {
    for_each_part(pool, [&](const Stream& stream, Address base, size_t, size_t bytes) {
      stream.copy(base + to * bytes, base + from * bytes, bytes);
    });
  }

  Limits limits_;
  bool has_encoder_;
  bool survives_faults_;
  std::function<void(const Kernel&)> on_launch_;
  Program program_;
  const Program::Output& logits_;
  StepValidator validator_;
  std::vector<Gpu> gpus_;
  DeviceSampler sampler_;
  std::map<int, StepGraphs> graphs_;  // by rows
  StepRows rows_;
  int logit_rows_ = 0;
  StepId last_id_ = 0;
  StepId current_ = 0;  // 0 while no pass's outputs are held
  std::vector<RetainedRow> retained_;
  std::map<std::string, std::vector<float>> host_outputs_;
};

}  // namespace

std::unique_ptr<ModelRunner> make_model_runner(const Graph& graph, const Limits& limits,
                                               RunnerOptions options) {
  return std::make_unique<CudaModelRunner>(graph, limits, std::move(options));
}

std::vector<DeviceInfo> infos_of(const std::vector<DevicePtr>& devices) {
  std::vector<DeviceInfo> infos;
  infos.reserve(devices.size());
  for (const DevicePtr& device : devices) infos.push_back(device->info());
  return infos;
}

}  // namespace sluice::cuda
