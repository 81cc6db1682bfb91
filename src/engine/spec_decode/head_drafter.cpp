#include "engine/spec_decode/head_drafter.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/log.h"

namespace sluice::engine {
namespace {

std::shared_ptr<const std::vector<float>> copy_row(std::span<const float> table, size_t rows, size_t row) {
  const size_t width = table.size() / rows;
  const std::span<const float> values = table.subspan(row * width, width);
  return std::make_shared<const std::vector<float>>(values.begin(), values.end());
}

// Gives the entries of freed blocks an id that is valid, and returns the first position that all tables hold.
int fill_freed_blocks(std::vector<std::vector<BlockId>>& tables) {
  int first = 0;
  for (std::vector<BlockId>& table : tables) {
    const auto held = std::ranges::find_if(table, [](BlockId block) { return block != kNoId; });
    std::fill(table.begin(), held, *held);
    first = std::max(first, static_cast<int>(held - table.begin()) * kBlockTokens);
  }
  return first;
}

}  // namespace

HeadDrafter::HeadDrafter(ModelRunner& target, const Cache& cache, bool has_cache)
    : target_(target), head_(*target.draft_head()), cache_(cache), has_cache_(has_cache) {}

// A sequence with several new tokens, which a grammar forced, has no hidden states for the last of them yet.
void HeadDrafter::propose(std::span<ScheduledSequence> batch) {
  std::vector<Draft> drafts;
  for (ScheduledSequence& scheduled : batch) {
    if (scheduled.max_draft_tokens <= 0 || scheduled.rows != 1) continue;
    if (HiddenStates previous = previous_hidden_states(*scheduled.sequence))
      drafts.push_back({&scheduled, std::move(previous)});
  }
  const size_t most_rows = head_.limits().max_sequences;
  try {
    while (!drafts.empty()) {
      for (size_t first = 0; first < drafts.size(); first += most_rows)
        extend(std::span(drafts).subspan(first, std::min(most_rows, drafts.size() - first)));
      std::erase_if(drafts, [](const Draft& draft) {
        return std::ssize(draft.scheduled->draft) == draft.scheduled->max_draft_tokens;
      });
    }
  } catch (const std::runtime_error& error) {
    // No reply needs a draft, so a head whose numbers overflow fails no request.
    if (!std::exchange(has_failed_, true)) log::warning(std::string("a draft is cut short: ") + error.what());
  }
}

// Outputs are read by logit row, so a chunk that ends without logits gets a row for the sake of the next.
void HeadDrafter::before_forward(std::span<ScheduledSequence> batch, StepInput& input) {
  std::vector<int>& logit_rows = input.logit_rows;
  last_logits_.clear();
  int added = 0;
  for (size_t index = 0; index < batch.size(); ++index) {
    ScheduledSequence& scheduled = batch[index];
    if (has_cache_)
      input.sequences[index].previous_hidden_states = previous_hidden_states(*scheduled.sequence);
    scheduled.first_logit += added;
    const int last_row = scheduled.first_row + scheduled.rows - 1;
    const auto place = std::ranges::lower_bound(logit_rows, last_row);
    last_logits_.push_back(static_cast<int>(place - logit_rows.begin()));
    if (place != logit_rows.end() && *place == last_row) continue;
    if (has_cache_ && scheduled.rows > 0 && std::ssize(logit_rows) < target_.limits().max_logit_rows) {
      logit_rows.insert(place, last_row);
      ++added;
    } else {
      last_logits_.back() = -1;
    }
  }
  logit_rows_ = logit_rows.size();
}

void HeadDrafter::observe(StepId step, std::span<const ScheduledSequence> batch) {
  if (logit_rows_ == 0) return;
  const std::span<const float> rows = target_.read_output(step, kDraftHiddenStates);
  for (size_t index = 0; index < batch.size(); ++index) {
    const ScheduledSequence& scheduled = batch[index];
    if (last_logits_[index] < 0) continue;
    const int position = scheduled.sequence->blocks.position;
    std::map<int, HiddenStates>& kept = kept_[scheduled.sequence->id];
    std::erase_if(kept, [&](const auto& entry) { return entry.first != position; });
    kept[position + scheduled.rows + scheduled.accepted] =
        copy_row(rows, logit_rows_, last_logits_[index] + scheduled.accepted);
  }
}

// Null at the first position and after a prefix hit. The head's key for that one token is then made of the
// token alone.
HeadDrafter::HiddenStates HeadDrafter::previous_hidden_states(const Sequence& sequence) const {
  const auto kept = kept_.find(sequence.id);
  if (kept == kept_.end()) return nullptr;
  const auto found = kept->second.find(sequence.blocks.position);
  return found == kept->second.end() ? nullptr : found->second;
}

// A head with a cache advances through the positions that the target is about to compute, which then replaces
// what it wrote. One without stays at the target's last position.
StepSequence HeadDrafter::head_row(const Draft& draft, int row) const {
  const Sequence& sequence = *draft.scheduled->sequence;
  StepSequence step = cache_.step_sequence(sequence.blocks, row, 1);
  step.position += has_cache_ ? static_cast<int>(draft.scheduled->draft.size()) : -1;
  const int masked_positions = has_cache_ ? 1 : fill_freed_blocks(step.block_tables);
  step.inputs_embeds = {
      {.rows = masked_positions},
      {step.position, 1, static_cast<int>(draft.hidden_states->size()), draft.hidden_states}};
  // M-RoPE counts an image's positions by its grid.
  std::ranges::copy_if(sequence.media.inputs_embeds, std::back_inserter(step.inputs_embeds),
                       [&](const InputEmbeds& image) { return image.end() <= step.position; });
  return step;
}

void HeadDrafter::extend(std::span<Draft> drafts) {
  StepInput input{.logit_rows = std::vector<int>(drafts.size())};
  std::iota(input.logit_rows.begin(), input.logit_rows.end(), 0);
  std::vector<ScheduledSequence*> batch;
  for (const Draft& draft : drafts) {
    const ScheduledSequence& scheduled = *draft.scheduled;
    input.sequences.push_back(head_row(draft, static_cast<int>(batch.size())));
    input.tokens.push_back(scheduled.draft.empty() ? scheduled.sequence->tokens.back()
                                                   : scheduled.draft.back());
    batch.push_back(draft.scheduled);
  }
  last_pass_ = head_.forward(std::move(input));
  const std::span<const float> rows = head_.read_output(last_pass_, kDraftHiddenStates);
  for (size_t row = 0; row < drafts.size(); ++row)
    drafts[row].hidden_states = copy_row(rows, drafts.size(), row);
  draw_drafts(head_, last_pass_, batch, target_.vocab_size());
}

}  // namespace sluice::engine
