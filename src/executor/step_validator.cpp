#include "executor/step_validator.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace sluice {

void require_within(const char* what, int64_t value, int64_t first, int64_t last) {
  if (value >= first && value <= last) return;
  throw std::out_of_range(std::string(what) + " " + std::to_string(value) + " is not from " +
                          std::to_string(first) + " to " + std::to_string(last));
}

namespace {

void require_below(const char* what, int64_t value, int64_t end) { require_within(what, value, 0, end - 1); }

void require_size(std::optional<size_t> given, size_t needed) {
  if (!given || *given == needed) return;
  throw std::length_error(std::to_string(*given) + " bytes were given for " + std::to_string(needed) +
                          " of cache");
}

void check_inputs_embeds(const StepSequence& sequence) {
  const int end = sequence.position + sequence.rows;
  for (const InputEmbeds& embeds : sequence.inputs_embeds) {
    if (embeds.end() <= sequence.position || embeds.position >= end) continue;
    require_within("inputs_embeds value count", int64_t{embeds.rows} * embeds.width, 0,
                   embeds.values ? std::ssize(*embeds.values) : 0);
    if (embeds.bidirectional)
      require_below("last position of bidirectional inputs_embeds", embeds.end() - 1, end);
  }
}

}  // namespace

StepValidator::StepValidator(const Graph& graph, CacheLayout layout, Limits limits)
    : layout_(std::move(layout)), limits_(std::move(limits)) {
  for (const Node& node : graph.nodes()) {
    if (std::holds_alternative<op::PreviousRow>(node.op)) previous_width_ = node.width;
    if (const auto* embed = std::get_if<op::Embed>(&node.op)) {
      int& end = embed->by_position ? end_position_ : end_token_;
      end = std::min(end, embed->vocab_size != 0 ? embed->vocab_size : embed->table->rows());
    }
  }
}

void StepValidator::check(const StepInput& input) const {
  const int64_t rows = std::ssize(input.tokens);
  require_within("token count", rows, 0, limits_.max_batch_tokens);
  require_within("logit row count", std::ssize(input.logit_rows), 0, limits_.max_logit_rows);
  for (const Token token : input.tokens) require_below("token", token, end_token_);
  for (int previous = -1; const int row : input.logit_rows)
    require_within("logit row", row, std::exchange(previous, row) + 1, rows - 1);

  int64_t next_row = 0;
  for (const StepSequence& sequence : input.sequences) {
    require_within("first row", sequence.first_row, next_row, next_row);
    require_within("row count", sequence.rows, 0, rows - next_row);
    next_row += sequence.rows;
    require_below("position", sequence.position, end_position_);
    require_below("position", int64_t{sequence.position} + sequence.rows - 1, end_position_);
    check_cache(sequence);
    check_inputs_embeds(sequence);
    if (const auto& previous = sequence.previous_hidden_states)
      require_within("width of the previous hidden states", std::ssize(*previous), previous_width_,
                     previous_width_);
  }
  require_within("total row count", next_row, rows, rows);
}

void StepValidator::check_cache(const StepSequence& sequence) const {
  if (layout_.state_bytes > 0) checked_slot(sequence.state_slot);
  const int last_entry = (sequence.position + sequence.rows - 1) / kBlockTokens;
  for (int group = 0; group < std::ssize(layout_.groups); ++group) {
    require_below("block table", group, std::ssize(sequence.block_tables));
    const std::vector<BlockId>& table = sequence.block_tables[group];
    require_below("block table entry", last_entry, std::ssize(table));
    const int window = layout_.groups[group].window;
    const int first = window == 0 ? 0 : std::max(0, sequence.position + 1 - window);
    const int blocks = limits_.blocks.at(group);
    for (int entry = first / kBlockTokens; entry <= last_entry; ++entry)
      require_below("block", table[entry], blocks);
  }
}

BlockId StepValidator::checked_block(int group, BlockId block, std::optional<size_t> bytes) const {
  require_below("KV cache group", group, std::ssize(layout_.groups));
  require_below("block", block, limits_.blocks.at(group));
  require_size(bytes, layout_.groups[group].block_bytes);
  return block;
}

StateSlot StepValidator::checked_slot(StateSlot slot, std::optional<size_t> bytes) const {
  require_below("state slot", slot, limits_.state_slots);
  require_size(bytes, layout_.state_bytes);
  return slot;
}

}  // namespace sluice
