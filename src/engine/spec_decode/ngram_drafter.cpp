#include <algorithm>

#include "engine/spec_decode/drafter.h"

namespace sluice::engine {
namespace {

// Code repeats short n-grams everywhere, and it takes a long one to tell those places apart.
constexpr int kComparedTokens = 32;

struct Occurrence {
  int end = 0;
  int length = 0;
};

// The longest earlier occurrence of the end of `tokens`, and of those the latest.
Occurrence find_suffix(TokenSpan tokens, int longest) {
  Occurrence best;
  const auto size = static_cast<int>(tokens.size());
  for (int end = size - 1; end > best.length && best.length < longest; --end) {
    int length = 0;
    while (length < std::min(end, longest) && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length > best.length) best = {end, length};
  }
  return best;
}

class NgramDrafter final : public Drafter {
 public:
  explicit NgramDrafter(const SpeculationOptions& options)
      : shortest_(std::max(1, options.prompt_lookup_min)), trusted_(options.prompt_lookup_max) {}

  void propose(std::span<ScheduledSequence> batch) override {
    for (ScheduledSequence& scheduled : batch) {
      if (scheduled.max_draft_tokens == 0) continue;
      const TokenSpan tokens = scheduled.sequence->tokens;
      const Occurrence found = find_suffix(tokens, std::max({kComparedTokens, shortest_, trusted_}));
      if (found.length < shortest_) continue;
      const int count = found.length >= trusted_
                            ? scheduled.max_draft_tokens
                            : std::min(scheduled.max_draft_tokens, found.length - shortest_ + 1);
      // An occurrence near the end continues into the draft itself, as a loop does.
      const TokenSpan following = tokens.subspan(found.end);
      for (int i = 0; i < count; ++i) scheduled.draft.push_back(following[i % following.size()]);
    }
  }

 private:
  int shortest_;
  int trusted_;
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter(const SpeculationOptions& options) {
  return std::make_unique<NgramDrafter>(options);
}

}  // namespace sluice::engine
