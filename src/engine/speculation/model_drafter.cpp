#include <algorithm>
#include <map>

#include "engine/speculation/drafter.h"

namespace sluice::engine {
namespace {

// How much faster than the larger model the draft model reads, in tokens a step, when it is behind.
constexpr int kCatchUpRows = 64;

// The draft model has a cache of its own, which only ever commits tokens that the larger model confirmed.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(Program& program, int vocab_size, bool prefix_caching)
      : program_(program), vocab_size_(vocab_size), cache_(program, prefix_caching, {}) {}

  void propose(std::span<Run> runs) override {
    std::vector<Run*> drafting = read_confirmed(runs);
    std::erase_if(drafting, [&](Run* run) { return !may_go_on(*run) || !cache_.save_state(lease(*run)); });
    for (std::vector<Run*> active = drafting; !active.empty();) {
      extend_drafts(active);
      std::erase_if(active, [&](Run* run) { return !may_go_on(*run); });
    }
    for (Run* run : drafting) cache_.end_saved_state(lease(*run), true);
  }

  void forget(const Sequence& sequence, bool remember) override {
    auto entry = leases_.extract(sequence.id);
    if (entry) cache_.close(entry.mapped(), sequence.tokens, remember);
  }

 private:
  Lease& lease(const Run& run) { return leases_.at(run.sequence->id); }

  Lease* find_or_open(const Sequence& sequence) {
    const auto found = leases_.find(sequence.id);
    if (found != leases_.end()) return &found->second;
    const TokenSpan reusable = TokenSpan(sequence.tokens).first(sequence.tokens.size() - 1);
    std::optional<Lease> opened =
        cache_.open(cache_.match(sequence.cache_salt, reusable), reusable, sequence.length(), 0);
    return opened ? &leases_.emplace(sequence.id, std::move(*opened)).first->second : nullptr;
  }

  // Computes confirmed tokens, prompts too. Returns the runs that this gave a first drafted token.
  std::vector<Run*> read_confirmed(std::span<Run> runs) {
    const Limits& limits = program_.limits();
    Batch batch;
    std::vector<Run*> reading;
    std::vector<Run*> drafting;
    for (Run& run : runs) {
      const Sequence& sequence = *run.sequence;
      if (sequence.is_streaming() && run.draft_room == 0) continue;  // backing off must cost nothing
      if (sequence.length() + run.draft_room > limits.max_context) continue;
      if (std::ssize(reading) == std::min(limits.max_sequences, limits.max_logit_rows)) break;
      Lease* held = find_or_open(sequence);
      if (held == nullptr) continue;
      cache_.slide(*held);
      // The last token is left for when its logits are wanted.
      const int unread = sequence.length() - held->position - (run.draft_room == 0 ? 1 : 0);
      const auto first_row = static_cast<int>(batch.tokens.size());
      const int wanted = std::min({unread, run.rows + kCatchUpRows, limits.max_batch_tokens - first_row});
      const int rows = wanted > 0 ? cache_.grow(*held, wanted) : 0;
      if (rows == 0) continue;
      // Two releases of one tokenizer may be padded to different sizes, and a span has no tokens.
      for (const Token token : TokenSpan(sequence.tokens).subspan(held->position, rows)) {
        batch.tokens.push_back(token >= 0 && token < program_.vocab_size() ? token : 0);
      }
      batch.sequences.push_back(held->batch_sequence(first_row, rows));
      reading.push_back(&run);
      if (run.draft_room == 0 || rows < unread) continue;
      batch.logit_rows.push_back(first_row + rows - 1);
      drafting.push_back(&run);
    }
    if (reading.empty()) return {};
    const std::span<const float> logits = program_.run(batch);
    for (size_t i = 0; i < reading.size(); ++i) {
      const BatchSequence& read = batch.sequences[i];
      cache_.commit(lease(*reading[i]), reading[i]->sequence->tokens, read.position + read.rows);
    }
    draw(drafting, logits);
    return drafting;
  }

  bool may_go_on(const Run& run) {
    const auto drafted = static_cast<int>(run.draft.size());
    return drafted < run.draft_room && cache_.grow(lease(run), drafted) == drafted;
  }

  void extend_drafts(const std::vector<Run*>& runs) {
    Batch batch;
    for (const Run* run : runs) {
      const auto row = static_cast<int>(batch.tokens.size());
      batch.tokens.push_back(run->draft.back());
      batch.sequences.push_back(lease(*run).batch_sequence(row, 1));
      batch.sequences.back().position += static_cast<int>(run->draft.size()) - 1;
      batch.logit_rows.push_back(row);
    }
    draw(runs, program_.run(batch));
  }

  // With the sequence's own random numbers, so that two models that agree draw the same token.
  void draw(const std::vector<Run*>& runs, std::span<const float> logits) {
    for (Run* run : runs) {
      const int position = run->sequence->length() + static_cast<int>(run->draft.size());
      const std::span<const float> row = logits.first(std::min(vocab_size_, program_.vocab_size()));
      run->draft.push_back(sampler_.draw(row, run->sequence->params, position));
      logits = logits.subspan(program_.vocab_size());
    }
  }

  Program& program_;
  int vocab_size_;
  Cache cache_;
  std::map<RequestId, Lease> leases_;
  Sampler sampler_;
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(Program& program, int vocab_size, bool prefix_caching) {
  return std::make_unique<ModelDrafter>(program, vocab_size, prefix_caching);
}

}  // namespace sluice::engine
