#include "backends/cuda/model_runner.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "backends/cuda/rank_group.h"
#include "backends/cuda/sampler.h"
#include "executor/draft_rows.h"
#include "executor/step_validator.h"

namespace sluice::cuda {
namespace {

class CudaModelRunner final : public ModelRunner {
 public:
  // `ranks` is a Partition, or for a draft head the RankGroup of its target.
  template <typename Ranks>
  CudaModelRunner(const Graph& graph, const Limits& limits, const RunnerOptions& options, CacheLayout layout,
                  Ranks&& ranks)
      : limits_(limits),
        layout_(std::move(layout)),
        has_encoder_(graph.encoder_nodes() > 0),
        survives_faults_(options.survives_faults),
        group_(std::forward<Ranks>(ranks), limits, options),
        root_(group_.ranks().front()),
        logits_(root_.program().outputs.find(kMainOutput)->second),
        validator_(graph, layout_, limits),
        sampler_(options.pool) {
    if (const Graph* head = graph.draft_head())
      draft_head_ = std::make_unique<CudaModelRunner>(*head, draft_head_limits(limits), options, layout_,
                                                      std::as_const(group_));
  }

  int vocab_size() const override { return logits_.width; }
  const CacheLayout& cache_layout() const override { return layout_; }
  const Limits& limits() const override { return limits_; }
  ModelRunner* draft_head() override { return draft_head_.get(); }

  bool enable_async() override { return is_async_ = group_.ranks().size() == 1 && root_.is_one_stream(); }

  void wait() override {
    checking_for_faults([&] { group_.wait(); });
    adapters_.clear();
  }

  StepId forward(StepInput input) override {
    current_ = 0;
    const auto make_rows = [&]() -> const StepRows& {
      validator_.check(input);
      for (const SampledToken& token : input.sampled_tokens) {
        const bool has_results = is_async_ && sampler_.is_all_on_device();
        require_within("sample", token.sample, 0, has_results ? sampler_.device_rows() - 1 : -1);
      }
      drafts_.assign(input, max_draft_rows());
      rows_.assign(input, has_encoder_);
      return rows_;
    };
    checking_for_faults([&] {
      group_.run(make_rows, static_cast<int>(input.sequences.size()),
                 input.sampled_tokens.empty() ? 0 : sampler_.results());
    });
    for (const StepSequence& sequence : input.sequences) {
      if (sequence.adapter) adapters_.push_back(sequence.adapter);
    }
    if (!is_async_) wait();
    logit_rows_ = static_cast<int>(input.logit_rows.size());
    return current_ = ++last_id_;
  }

  std::future<StepOutput> sample(StepId step, std::span<const SampleRow> rows) override {
    checking_for_faults([&] { sampler_.start(stream_of(logits_), logits_of(step), rows); });
    std::future<StepOutput> output =
        std::async(std::launch::deferred, [this, adapters = std::exchange(adapters_, {})] {
          StepOutput samples;
          checking_for_faults([&] { samples = sampler_.finish(); });
          return samples;
        });
    if (!is_async_ || !sampler_.is_all_on_device()) output.wait();
    return output;
  }

  std::span<const float> read_output(StepId step, std::string_view name) override {
    const auto found = root_.program().outputs.find(name);
    if (found == root_.program().outputs.end())
      throw std::invalid_argument("the model has no output named '" + std::string(name) + "'");
    const DeviceLogits main = logits_of(step);
    if (name != kMainOutput && step != current_) throw std::logic_error("a retained row has logits only");
    const DeviceLogits source = name == kMainOutput ? main : rows_of(found->second);
    std::vector<float>& values = host_outputs_[found->first];
    const size_t stride = source.stride / sizeof(float);
    const size_t width = source.width;
    values.resize(source.rows == 0 ? 0 : (source.rows - 1) * stride + width);
    checking_for_faults([&] {
      stream_of(found->second).download(std::as_writable_bytes(std::span(values)), source.address);
    });
    for (int row = 1; row < source.rows; ++row)
      std::memmove(&values[row * width], &values[row * stride], width * sizeof(float));
    return std::span(values).first(source.rows * width);
  }

  int max_draft_rows() const override { return root_.program().max_draft_rows; }
  void accept_drafts(std::span<const int> accepted) override {
    const StepInput drafts = drafts_.take(accepted);
    rows_.assign(drafts, false);
    group_.accept_drafts(rows_, static_cast<int>(drafts.sequences.size()));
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
  struct RetainedRow {
    StepId step;  // 0 while it is free
    DeviceBuffer logits;
  };

  // After a kernel's fault every call to the driver fails, until the process ends. So no request could be
  // served.
  void checking_for_faults(const std::function<void()>& action) const {
    try {
      action();
    } catch (...) {
      try {
        if (!survives_faults_) group_.wait();
      } catch (const std::runtime_error& error) {
        end_process(error.what());
      }
      throw;
    }
  }

  const Stream& stream_of(const Program::Output& output) const {
    return root_.gpus()[output.view.buffer->device].stream;
  }

  DeviceLogits rows_of(const Program::Output& output) const {
    const Buffer& buffer = *output.view.buffer;
    return {root_.gpus()[buffer.device].memory.of(buffer) + output.view.offset,
            static_cast<size_t>(buffer.stride), logit_rows_, output.width};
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
    for (size_t offset = 0; const Rank& rank : group_.ranks()) {
      for (size_t index = 0; const Rank::Gpu& gpu : rank.gpus()) {
        const CacheLayout& part = rank.program().cache.parts[index++];
        const size_t bytes = pool == state_pool() ? part.state_bytes : part.groups[pool].block_bytes;
        visit(gpu.stream, gpu.memory.pools[pool], std::exchange(offset, offset + bytes), bytes);
      }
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
  CacheLayout layout_;
  bool has_encoder_;
  bool survives_faults_;
  RankGroup group_;
  const Rank& root_;  // it has the outputs
  const Program::Output& logits_;
  StepValidator validator_;
  DeviceSampler sampler_;
  StepRows rows_;
  DraftRows drafts_;
  bool is_async_ = false;
  // Of the passes that may be running. A request can end, and its adapter be unloaded, before they have.
  std::vector<std::shared_ptr<const Adapter>> adapters_;
  int logit_rows_ = 0;
  StepId last_id_ = 0;
  StepId current_ = 0;  // 0 while no pass's outputs are held
  std::vector<RetainedRow> retained_;
  std::map<std::string, std::vector<float>> host_outputs_;
  std::unique_ptr<ModelRunner> draft_head_;
};

}  // namespace

std::unique_ptr<ModelRunner> make_model_runner(const Graph& graph, const Limits& limits,
                                               const RunnerOptions& options) {
  Partition partition(graph, limits, options);
  CacheLayout layout = partition.layout;
  return std::make_unique<CudaModelRunner>(graph, limits, options, std::move(layout), std::move(partition));
}

}  // namespace sluice::cuda
