#include "backends/cpu/model_runner.h"

#include <cstring>
#include <stdexcept>
#include <string>

#include "backends/cpu/lowering.h"
#include "executor/draft_rows.h"
#include "executor/host_model_runner.h"
#include "executor/step_validator.h"

namespace sluice::cpu {
namespace {

class CpuModelRunner final : public HostModelRunner {
 public:
  // With `target`, the graph is its draft head, and uses its weights and its cache.
  CpuModelRunner(const Graph& graph, const Limits& limits, const Precision& precision, const Kernels& kernels,
                 std::shared_ptr<ThreadPool> threads, WeightCache* weight_cache,
                 const CpuModelRunner* target = nullptr)
      : HostModelRunner(threads),
        limits_(limits),
        has_encoder_(graph.encoder_nodes() > 0),
        vocab_size_(graph.nodes().back().width),
        workspace_(kernels, pool(),
                   target != nullptr ? target->workspace_.cache : CacheStore(graph, precision, kernels)),
        validator_(graph, workspace_.cache.layout(), limits),
        weights_(target != nullptr ? target->weights_
                                   : std::make_shared<Weights>(graph, precision, kernels, pool())) {
    const std::array max_rows = {limits.max_batch_tokens, limits.max_logit_rows};
    schedule_ = lower(graph, max_rows, *weights_, workspace_, activations_);
    for (const RowSpace space : {kTokenRows, kLogitRows}) rows_[space].reserve(max_rows[space]);
    if (has_encoder_) encoder_rows_.reserve(max_rows[kTokenRows]);
    activations_.allocate(max_rows);
    workspace_.need_scratch(weights_->scratch_bytes());
    workspace_.allocate();
    if (target != nullptr) return;
    workspace_.cache.reserve(limits, pool().nodes());
    if (const Graph* head = graph.draft_head())
      draft_head_ = std::make_unique<CpuModelRunner>(*head, draft_head_limits(limits), precision, kernels,
                                                     std::move(threads), nullptr, this);
    weights_->load(weight_cache);
  }

  int vocab_size() const override { return vocab_size_; }
  const CacheLayout& cache_layout() const override { return workspace_.cache.layout(); }
  const Limits& limits() const override { return limits_; }
  ModelRunner* draft_head() override { return draft_head_.get(); }

  int max_draft_rows() const override { return kMaxDraftRows; }
  void accept_drafts(std::span<const int> accepted) override {
    const StepInput drafts = drafts_.take(accepted);
    const ThreadPool::Lock lock(pool());
    for (const Schedule::Entry& entry : schedule_.entries) entry.stage->accept_drafts(drafts);
  }

  void read_block(int group, BlockId block, std::span<std::byte> out) const override {
    std::memmove(out.data(), block_data(group, block, out.size()), out.size());
  }
  void write_block(int group, BlockId block, std::span<const std::byte> in) override {
    std::memmove(block_data(group, block, in.size()), in.data(), in.size());
  }
  void copy_block(int group, BlockId from, BlockId to) override {
    const uint8_t* source = block_data(group, from);
    std::memmove(block_data(group, to), source, cache_layout().groups[group].block_bytes);
  }
  void read_state(StateSlot slot, std::span<std::byte> out) const override {
    std::memmove(out.data(), slot_data(slot, out.size()), out.size());
  }
  void write_state(StateSlot slot, std::span<const std::byte> in) override {
    std::memmove(slot_data(slot, in.size()), in.data(), in.size());
  }
  void copy_state(StateSlot from, StateSlot to) override {
    std::memmove(slot_data(to), slot_data(from), cache_layout().state_bytes);
  }

 private:
  std::span<float> execute(const StepInput& batch) override {
    validator_.check(batch);
    drafts_.assign(batch, kMaxDraftRows);
    list_rows(batch);
    const ThreadPool::Lock lock(pool());
    for (const auto& [space, stage, encodes] : schedule_.entries) {
      const std::vector<Row>& rows = encodes ? encoder_rows_ : rows_[space];
      if (!rows.empty()) stage->run(batch, rows);
    }
    weights_->check_unchanged();
    return {schedule_.logits->floats(0), batch.logit_rows.size() * vocab_size_};
  }

  // The value stays in its activation buffer, so a step pays nothing unless it is read.
  std::span<const float> extra_output(std::string_view name) override {
    const auto found = schedule_.outputs.find(name);
    if (found == schedule_.outputs.end()) return HostModelRunner::extra_output(name);
    Schedule::Output& output = found->second;
    const std::vector<Row>& rows = rows_[kLogitRows];
    output.dense.resize(rows.size() * output.width);
    for (int index = 0; index < std::ssize(rows); ++index) {
      const int row = output.buffer->space == kTokenRows ? rows[index].token_row : index;
      std::copy_n(output.buffer->floats(row), output.width, &output.dense[index * output.width]);
    }
    return output.dense;
  }

  uint8_t* block_data(int group, BlockId block, std::optional<size_t> bytes = {}) const {
    return workspace_.cache.block(group, validator_.checked_block(group, block, bytes));
  }

  uint8_t* slot_data(StateSlot slot, std::optional<size_t> bytes = {}) const {
    return workspace_.cache.slot(validator_.checked_slot(slot, bytes));
  }

  void list_rows(const StepInput& batch) {
    auto& [tokens, logits] = rows_;
    tokens.clear();
    logits.clear();
    encoder_rows_.clear();
    int row = 0;
    for (const StepSequence& sequence : batch.sequences) {
      for (int position = sequence.position; position < sequence.position + sequence.rows;
           ++position, ++row) {
        const bool encodes = has_encoder_ && embeds_at(sequence.inputs_embeds, position) != nullptr;
        std::vector<Row>& rows = encodes ? encoder_rows_ : tokens;
        rows.push_back({&sequence, position, batch.tokens[row], static_cast<int>(rows.size())});
        if (logits.size() == batch.logit_rows.size() || batch.logit_rows[logits.size()] != row) continue;
        if (encodes)
          throw std::out_of_range("row " + std::to_string(row) + " is an encoder input, and has no logits");
        logits.push_back(rows.back());
      }
    }
  }

  Limits limits_;
  bool has_encoder_;
  int vocab_size_;
  Workspace workspace_;
  StepValidator validator_;
  std::shared_ptr<Weights> weights_;
  Activations activations_;
  DraftRows drafts_;
  Schedule schedule_;
  std::array<std::vector<Row>, 2> rows_;
  std::vector<Row> encoder_rows_;
  std::unique_ptr<ModelRunner> draft_head_;
};

size_t working_bytes(const Graph& graph, const Limits& limits, const Weights& weights, Workspace workspace) {
  const std::array max_rows = {limits.max_batch_tokens, limits.max_logit_rows};
  Activations activations;
  lower(graph, max_rows, weights, workspace, activations);
  workspace.need_scratch(weights.scratch_bytes());
  return activations.plan(max_rows) + workspace.bytes();
}

}  // namespace

std::unique_ptr<ModelRunner> make_model_runner(const Graph& graph, const Limits& limits,
                                               const Precision& precision, const Kernels& kernels,
                                               std::shared_ptr<ThreadPool> pool, WeightCache* weight_cache) {
  return std::make_unique<CpuModelRunner>(graph, limits, precision, kernels, std::move(pool), weight_cache);
}

MemoryProfile profile_model_runner(const Graph& graph, const Limits& limits, const Precision& precision,
                                   const Kernels& kernels, ThreadPool& pool) {
  const Weights weights(graph, precision, kernels, pool);
  const CacheStore cache(graph, precision, kernels);
  const Graph* head = graph.draft_head();
  MemoryProfile profile{
      .layout = cache.layout(), .weight_bytes = weights.bytes(), .has_draft_head = head != nullptr};
  if (limits.max_batch_tokens == 0) return profile;
  profile.working_bytes = working_bytes(graph, limits, weights, {kernels, pool, cache});
  if (head != nullptr)
    profile.working_bytes += working_bytes(*head, draft_head_limits(limits), weights, {kernels, pool, cache});
  return profile;
}

}  // namespace sluice::cpu
