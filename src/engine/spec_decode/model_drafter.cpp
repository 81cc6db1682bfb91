#include <algorithm>
#include <map>

#include "engine/spec_decode/drafter.h"

namespace sluice::engine {
namespace {

// A draft model that has fallen behind prefills this many more tokens per step than the target model.
constexpr int kCatchUpRows = 64;

// The draft model has a cache of its own, which only ever commits tokens that the target model confirmed.
// It takes its snapshots where the target does, and so resumes there.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(ModelRunner& runner, int vocab_size, bool prefix_caching, const CacheStorage& storage)
      : runner_(runner), vocab_size_(vocab_size), cache_(runner, prefix_caching, storage) {}

  void propose(std::span<ScheduledSequence> batch) override {
    std::vector<Chunk> chunks = choose_chunks(batch);
    std::vector<ScheduledSequence*> drafting;
    while (!chunks.empty()) prefill(chunks, drafting);
    std::erase_if(drafting, [&](ScheduledSequence* scheduled) {
      return !may_extend(*scheduled) || !cache_.save_state(blocks(*scheduled));
    });
    for (std::vector<ScheduledSequence*> active = drafting; !active.empty();) {
      extend_drafts(active);
      std::erase_if(active, [&](ScheduledSequence* scheduled) { return !may_extend(*scheduled); });
    }
    for (ScheduledSequence* scheduled : drafting) cache_.end_saved_state(blocks(*scheduled), true);
  }

  bool prepare(const Sequence& sequence) override {
    if (!cache_.has_connector()) return true;
    const std::shared_ptr<const Search> ended =
        lookups_[sequence.id].is_pending() ? nullptr : lookups_[sequence.id].search;
    if (find_or_open(sequence) != nullptr) return true;
    // It has no room if a search that had ended led to nothing being opened.
    return !held_.contains(sequence.id) && lookups_[sequence.id].search == ended;
  }

  void forget(const Sequence& sequence, bool cache_prefix) override {
    lookups_.erase(sequence.id);
    auto entry = held_.extract(sequence.id);
    if (entry) cache_.close(entry.mapped(), sequence.tokens, cache_prefix);
  }

  void discard_all() override {
    held_.clear();
    lookups_.clear();
    cache_.discard_all();
  }

  Cache* cache() override { return &cache_; }

 private:
  // Confirmed tokens that are to be computed in this step.
  struct Chunk {
    ScheduledSequence* scheduled;
    int rows;
  };

  SequenceBlocks& blocks(const ScheduledSequence& scheduled) { return held_.at(scheduled.sequence->id); }

  // Null while the sequence has no room, or its prefix is on its way from the connector.
  SequenceBlocks* find_or_open(const Sequence& sequence) {
    Lookup& lookup = lookups_[sequence.id];
    auto found = held_.find(sequence.id);
    if (found == held_.end()) {
      CacheRequest request = sequence.cache_request();
      request.reusable = sequence.length() - 1;
      Match match = cache_.match(request);
      if (!cache_.match_stored(request, lookup, match) || !cache_.has_room(request, match, 0)) return nullptr;
      found = held_.emplace(sequence.id, cache_.open(request, match)).first;
      lookup.search.reset();
    }
    if (cache_.load(found->second, sequence.tokens, lookup))
      return found->second.is_loaded() ? &found->second : nullptr;
    cache_.close(found->second, sequence.tokens, false);
    held_.erase(found);
    return find_or_open(sequence);
  }

  std::vector<Chunk> choose_chunks(std::span<ScheduledSequence> batch) {
    const Limits& limits = runner_.limits();
    std::vector<Chunk> chunks;
    int rows_left = limits.max_batch_tokens;
    for (ScheduledSequence& scheduled : batch) {
      const Sequence& sequence = *scheduled.sequence;
      if (sequence.is_decoding() && scheduled.max_draft_tokens == 0)
        continue;  // backing off must cost nothing
      if (sequence.length() + scheduled.max_draft_tokens > limits.max_context) continue;
      if (std::ssize(chunks) == std::min(limits.max_sequences, limits.max_logit_rows)) break;
      SequenceBlocks* held = find_or_open(sequence);
      if (held == nullptr) continue;
      cache_.slide(*held);
      // The last token is left for when its logits are wanted.
      const int uncomputed = sequence.length() - held->position - (scheduled.max_draft_tokens == 0 ? 1 : 0);
      const int wanted = std::min({uncomputed, scheduled.rows + kCatchUpRows, rows_left});
      const int rows = wanted > 0 ? cache_.grow(*held, wanted) : 0;
      if (rows > 0) chunks.push_back({&scheduled, rows});
      rows_left -= rows;
    }
    return chunks;
  }

  // Computes each chunk up to its next snapshot, and leaves the rest in `chunks`. The sequences that this
  // gives a first draft token are added to `drafting`.
  void prefill(std::vector<Chunk>& chunks, std::vector<ScheduledSequence*>& drafting) {
    StepInput input;
    std::vector<ScheduledSequence*> ending;
    for (auto& [scheduled, rows_left] : chunks) {
      const SequenceBlocks& held = blocks(*scheduled);
      const Sequence& sequence = *scheduled->sequence;
      const auto first_row = static_cast<int>(input.tokens.size());
      const int rows = cache_.chunk_rows(held, rows_left);
      rows_left -= rows;
      // Two releases of one tokenizer may be padded to different sizes, and input embeddings are no tokens.
      for (const Token token : TokenSpan(sequence.tokens).subspan(held.position, rows)) {
        input.tokens.push_back(token >= 0 && token < runner_.vocab_size() ? token : 0);
      }
      input.sequences.push_back(cache_.step_sequence(held, first_row, rows));
      if (held.position + rows < sequence.length()) continue;
      input.logit_rows.push_back(first_row + rows - 1);
      ending.push_back(scheduled);
    }
    const StepId step = runner_.forward(input);
    for (size_t i = 0; i < chunks.size(); ++i) {
      const StepSequence& read = input.sequences[i];
      cache_.commit(blocks(*chunks[i].scheduled), chunks[i].scheduled->sequence->tokens,
                    read.position + read.rows);
    }
    draw_drafts(runner_, step, ending, vocab_size_);
    drafting.insert(drafting.end(), ending.begin(), ending.end());
    std::erase_if(chunks, [](const Chunk& chunk) { return chunk.rows == 0; });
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
      input.sequences.push_back(cache_.step_sequence(blocks(*scheduled), row, 1));
      input.sequences.back().position += static_cast<int>(scheduled->draft.size()) - 1;
      input.logit_rows.push_back(row);
    }
    draw_drafts(runner_, runner_.forward(std::move(input)), batch, vocab_size_);
  }

  ModelRunner& runner_;
  int vocab_size_;
  Cache cache_;
  std::map<RequestId, SequenceBlocks> held_;
  std::map<RequestId, Lookup> lookups_;
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(ModelRunner& runner, int vocab_size, bool prefix_caching,
                                            const CacheStorage& storage) {
  return std::make_unique<ModelDrafter>(runner, vocab_size, prefix_caching, storage);
}

}  // namespace sluice::engine
