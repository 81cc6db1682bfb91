#include <algorithm>
#include <map>
#include <stdexcept>

#include "engine/spec_decode/drafter.h"

namespace sluice::engine {
namespace {

// A draft model that has fallen behind prefills this many more tokens per step than the target model.
constexpr int kCatchUpRows = 64;

// The draft model has a cache of its own, which only ever commits tokens that the target model confirmed.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(ModelRunner& runner, int vocab_size, bool prefix_caching)
      : runner_(runner), vocab_size_(vocab_size), cache_(runner, prefix_caching, {}) {}

  void propose(std::span<ScheduledSequence> batch) override {
    std::vector<ScheduledSequence*> drafting = prefill(batch);
    std::erase_if(drafting, [&](ScheduledSequence* scheduled) {
      return !may_extend(*scheduled) || !cache_.save_state(blocks(*scheduled));
    });
    for (std::vector<ScheduledSequence*> active = drafting; !active.empty();) {
      extend_drafts(active);
      std::erase_if(active, [&](ScheduledSequence* scheduled) { return !may_extend(*scheduled); });
    }
    for (ScheduledSequence* scheduled : drafting) cache_.end_saved_state(blocks(*scheduled), true);
  }

  void forget(const Sequence& sequence, bool cache_prefix) override {
    auto entry = held_.extract(sequence.id);
    if (entry) cache_.close(entry.mapped(), sequence.tokens, cache_prefix);
  }

  void discard_all() override {
    held_.clear();
    cache_.discard_all();
  }

 private:
  SequenceBlocks& blocks(const ScheduledSequence& scheduled) { return held_.at(scheduled.sequence->id); }

  SequenceBlocks* find_or_open(const Sequence& sequence) {
    const auto found = held_.find(sequence.id);
    if (found != held_.end()) return &found->second;
    const TokenSpan reusable = TokenSpan(sequence.tokens).first(sequence.tokens.size() - 1);
    std::optional<SequenceBlocks> opened =
        cache_.open(cache_.match(sequence.cache_salt, reusable), reusable, sequence.length(), 0);
    return opened ? &held_.emplace(sequence.id, std::move(*opened)).first->second : nullptr;
  }

  // Computes confirmed tokens, prompts too. Returns the sequences that this gave a first draft token.
  std::vector<ScheduledSequence*> prefill(std::span<ScheduledSequence> batch) {
    const Limits& limits = runner_.limits();
    StepInput input;
    std::vector<ScheduledSequence*> prefilled;
    std::vector<ScheduledSequence*> drafting;
    for (ScheduledSequence& scheduled : batch) {
      const Sequence& sequence = *scheduled.sequence;
      if (sequence.is_decoding() && scheduled.max_draft_tokens == 0)
        continue;  // backing off must cost nothing
      if (sequence.length() + scheduled.max_draft_tokens > limits.max_context) continue;
      if (std::ssize(prefilled) == std::min(limits.max_sequences, limits.max_logit_rows)) break;
      SequenceBlocks* held = find_or_open(sequence);
      if (held == nullptr) continue;
      cache_.slide(*held);
      // The last token is left for when its logits are wanted.
      const int uncomputed = sequence.length() - held->position - (scheduled.max_draft_tokens == 0 ? 1 : 0);
      const auto first_row = static_cast<int>(input.tokens.size());
      const int wanted =
          std::min({uncomputed, scheduled.rows + kCatchUpRows, limits.max_batch_tokens - first_row});
      const int rows = wanted > 0 ? cache_.grow(*held, wanted) : 0;
      if (rows == 0) continue;
      // Two releases of one tokenizer may be padded to different sizes, and input embeddings are no tokens.
      for (const Token token : TokenSpan(sequence.tokens).subspan(held->position, rows)) {
        input.tokens.push_back(token >= 0 && token < runner_.vocab_size() ? token : 0);
      }
      input.sequences.push_back(held->step_sequence(first_row, rows));
      prefilled.push_back(&scheduled);
      if (scheduled.max_draft_tokens == 0 || rows < uncomputed) continue;
      input.logit_rows.push_back(first_row + rows - 1);
      drafting.push_back(&scheduled);
    }
    if (prefilled.empty()) return {};
    const StepId step = runner_.forward(input);
    for (size_t i = 0; i < prefilled.size(); ++i) {
      const StepSequence& read = input.sequences[i];
      cache_.commit(blocks(*prefilled[i]), prefilled[i]->sequence->tokens, read.position + read.rows);
    }
    draw(drafting, step);
    return drafting;
  }

  bool may_extend(const ScheduledSequence& scheduled) {
    const auto drafted = static_cast<int>(scheduled.draft.size());
    return drafted < scheduled.max_draft_tokens && cache_.grow(blocks(scheduled), drafted) == drafted;
  }

  void extend_drafts(const std::vector<ScheduledSequence*>& batch) {
    StepInput input;
    for (const ScheduledSequence* scheduled : batch) {
      const auto row = static_cast<int>(input.tokens.size());
      input.tokens.push_back(scheduled->draft.back());
      input.sequences.push_back(blocks(*scheduled).step_sequence(row, 1));
      input.sequences.back().position += static_cast<int>(scheduled->draft.size()) - 1;
      input.logit_rows.push_back(row);
    }
    draw(batch, runner_.forward(std::move(input)));
  }

  // With the sequence's own random numbers, so that two models that agree draw the same token.
  void draw(const std::vector<ScheduledSequence*>& batch, StepId step) {
    std::vector<SampleRow> rows;
    rows.reserve(batch.size());
    for (const ScheduledSequence* scheduled : batch) {
      rows.push_back({.mode = SampleRow::Mode::kDraft,
                      .row = static_cast<int>(rows.size()),
                      .position = scheduled->sequence->length() + static_cast<int>(scheduled->draft.size()),
                      .params = &scheduled->sequence->params,
                      .vocab_size = vocab_size_});
    }
    const StepOutput samples = runner_.sample(step, rows).get();
    for (size_t i = 0; i < batch.size(); ++i) {
      if (samples[i].error) throw std::runtime_error("the draft model failed: " + *samples[i].error);
      batch[i]->draft.push_back(samples[i].token);
    }
  }

  ModelRunner& runner_;
  int vocab_size_;
  Cache cache_;
  std::map<RequestId, SequenceBlocks> held_;
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(ModelRunner& runner, int vocab_size, bool prefix_caching) {
  return std::make_unique<ModelDrafter>(runner, vocab_size, prefix_caching);
}

}  // namespace sluice::engine
