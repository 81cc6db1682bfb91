#include "backends/cpu/model_runner.h"

#include <climits>
#include <cstring>
#include <stdexcept>
#include <string>

#include "backends/cpu/lowering.h"
#include "executor/host_model_runner.h"

namespace sluice::cpu {
namespace {

void require_below(const char* what, int64_t value, int64_t end) {
  if (value < 0 || value >= end) {
    throw std::out_of_range(std::string(what) + " " + std::to_string(value) + " is not from 0 to " +
                            std::to_string(end - 1));
  }
}

class CpuModelRunner final : public HostModelRunner {
 public:
  CpuModelRunner(const Graph& graph, const Limits& limits, const Options& options, const Kernels& kernels)
      : HostModelRunner(std::make_shared<ThreadPool>(1)),
        limits_(limits),
        has_encoder_(graph.encoder_nodes() > 0),
        vocab_size_(graph.nodes().back().width),
        workspace_(kernels, options.threads, CacheStore(graph, options, kernels)),
        weights_(graph, options, kernels) {
    for (const Node& node : graph.nodes()) {
      if (const auto* embed = std::get_if<op::Embed>(&node.op)) {
        int& end = embed->by_position ? end_position_ : end_token_;
        end = std::min(end, embed->table->rows());
      }
    }
    const std::array max_rows = {limits.max_batch_tokens, limits.max_logit_rows};
    schedule_ = lower(graph, max_rows, weights_, workspace_, activations_);
    for (const RowSpace space : {kTokenRows, kLogitRows}) rows_[space].reserve(max_rows[space]);
    if (has_encoder_) encoder_rows_.reserve(max_rows[kTokenRows]);
    activations_.allocate(max_rows);
    workspace_.need_scratch(weights_.scratch_bytes());
    workspace_.allocate();
    workspace_.cache.reserve(limits);
    weights_.pack(workspace_.pool);
  }

  int vocab_size() const override { return vocab_size_; }
  const CacheLayout& cache_layout() const override { return workspace_.cache.layout(); }
  const Limits& limits() const override { return limits_; }

  std::span<float> execute(const StepInput& batch) override {
    place_rows(batch);
    for (const auto& [space, stage, encodes] : schedule_.entries) {
      const std::vector<Row>& rows = encodes ? encoder_rows_ : rows_[space];
      if (!rows.empty()) stage->run(batch, rows);
    }
    return {schedule_.logits->floats(0), batch.logit_rows.size() * vocab_size_};
  }

  void read_block(int group, BlockId page, std::span<std::byte> out) const override {
    copy(block_bytes(group, page), out);
  }
  void write_block(int group, BlockId page, std::span<const std::byte> in) override {
    copy(in, block_bytes(group, page));
  }
  void copy_block(int group, BlockId from, BlockId to) override {
    copy(block_bytes(group, from), block_bytes(group, to));
  }
  void read_state(StateSlot slot, std::span<std::byte> out) const override { copy(slot_bytes(slot), out); }
  void write_state(StateSlot slot, std::span<const std::byte> in) override { copy(in, slot_bytes(slot)); }
  void copy_state(StateSlot from, StateSlot to) override { copy(slot_bytes(from), slot_bytes(to)); }

 private:
  static void copy(std::span<const std::byte> from, std::span<std::byte> to) {
    if (from.size() != to.size()) {
      throw std::length_error("cannot copy " + std::to_string(from.size()) + " bytes of cache to " +
                              std::to_string(to.size()));
    }
    std::memmove(to.data(), from.data(), from.size());
  }

  std::span<std::byte> block_bytes(int group, BlockId page) const {
    require_below("page", page, limits_.blocks.at(group));
    return std::as_writable_bytes(
        std::span(workspace_.cache.page(group, page), cache_layout().groups[group].block_bytes));
  }

  std::span<std::byte> slot_bytes(StateSlot slot) const {
    require_below("state slot", slot, limits_.state_slots);
    return std::as_writable_bytes(std::span(workspace_.cache.slot(slot), cache_layout().state_bytes));
  }

  // Checks whatever will index a table, so that a faulty batch is an exception and not a stray write.
  void place_rows(const StepInput& batch) {
    require_below("token count", std::ssize(batch.tokens), limits_.max_batch_tokens + 1);
    require_below("logit row count", std::ssize(batch.logit_rows), limits_.max_logit_rows + 1);
    auto& [tokens, logits] = rows_;
    tokens.clear();
    logits.clear();
    encoder_rows_.clear();
    int row = 0;
    for (const StepSequence& sequence : batch.sequences) {
      check_cache(sequence);
      check_spans(sequence);
      for (int position = sequence.position; position < sequence.position + sequence.rows;
           ++position, ++row) {
        require_below("token", batch.tokens.at(row), end_token_);
        const bool encodes = has_encoder_ && embeds_at(sequence.inputs_embeds, position) != nullptr;
        std::vector<Row>& rows = encodes ? encoder_rows_ : tokens;
        rows.push_back({&sequence, position, batch.tokens[row], static_cast<int>(rows.size())});
        if (!encodes && logits.size() < batch.logit_rows.size() && batch.logit_rows[logits.size()] == row)
          logits.push_back(rows.back());
      }
    }
    if (logits.size() < batch.logit_rows.size())
      throw std::out_of_range("row " + std::to_string(batch.logit_rows[logits.size()]) +
                              " can have no logits");
  }

  static void check_spans(const StepSequence& sequence) {
    const int end = sequence.position + sequence.rows;
    for (const InputEmbeds& span : sequence.inputs_embeds) {
      require_below("given value count", int64_t{span.rows} * span.width, std::ssize(*span.values) + 1);
      if (span.bidirectional && span.position < end)
        require_below("span's last position", span.end() - 1, end);
    }
  }

  void check_cache(const StepSequence& sequence) const {
    const int last = sequence.position + sequence.rows - 1;
    require_below("position", last, end_position_);
    const CacheLayout& layout = cache_layout();
    if (layout.state_bytes > 0) require_below("state slot", sequence.state_slot, limits_.state_slots);
    for (size_t group = 0; group < layout.groups.size(); ++group) {
      const auto& table = sequence.block_tables.at(group);
      const int window = layout.groups[group].window;
      const int first = window == 0 ? 0 : std::max(0, sequence.position + 1 - window);
      require_below("page table entry", last / kBlockTokens, std::ssize(table));
      for (int entry = first / kBlockTokens; entry <= last / kBlockTokens; ++entry) {
        require_below("page", table[entry], limits_.blocks[group]);
      }
    }
  }

  Limits limits_;
  bool has_encoder_;
  int vocab_size_;
  int end_token_ = INT_MAX;
  int end_position_ = INT_MAX;
  Workspace workspace_;
  Weights weights_;
  Activations activations_;
  Schedule schedule_;
  std::array<std::vector<Row>, 2> rows_;
  std::vector<Row> encoder_rows_;
};

}  // namespace

std::unique_ptr<ModelRunner> make_model_runner(const Graph& graph, const Limits& limits,
                                               const Options& options, const Kernels& kernels) {
  return std::make_unique<CpuModelRunner>(graph, limits, options, kernels);
}

}  // namespace sluice::cpu
