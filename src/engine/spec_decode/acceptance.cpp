#include "engine/spec_decode/acceptance.h"

#include <algorithm>

namespace sluice::engine {
namespace {

// A model's tokens are told apart by their place in the draft, and the rest by their match: its length,
// whether it is ambiguous, and whether it is from the corpus.
constexpr int kModelKinds = 3;
constexpr std::array kMatchLengths = {1, 2, 3, 4, 5, 7, 10, 16, 32};
constexpr std::array kMatchPriors = {0.12, 0.25, 0.38, 0.48, 0.58, 0.7, 0.8, 0.9, 0.95};
constexpr int kLengths = kMatchLengths.size();
static_assert(DraftKind::kCount == kModelKinds + 4 * kLengths);

constexpr double kModelPrior = 0.7;
constexpr double kAmbiguityFactor = 0.7;
constexpr double kPriorWeight = 3;

}  // namespace

DraftKind DraftKind::of_lookup(const LookupDraft& draft, int index) {
  const auto length = std::ranges::upper_bound(kMatchLengths, draft.match_length + index) - 1;
  const int group = (draft.is_from_corpus ? 2 : 0) + (draft.is_ambiguous && index == 0 ? 1 : 0);
  return DraftKind(kModelKinds + group * kLengths + static_cast<int>(length - kMatchLengths.begin()));
}

DraftKind DraftKind::of_model(int index) { return DraftKind(std::min(index, kModelKinds - 1)); }

double DraftKind::prior() const {
  if (id_ < kModelKinds) return kModelPrior;
  const bool is_ambiguous = (id_ - kModelKinds) / kLengths % 2 == 1;
  return kMatchPriors[(id_ - kModelKinds) % kLengths] * (is_ambiguous ? kAmbiguityFactor : 1);
}

double AcceptanceRates::rate(DraftKind kind, double prior) const {
  const Tally& tally = tallies_[kind.id()];
  return (tally.accepted + kPriorWeight * prior) / (tally.drafted + kPriorWeight);
}

void AcceptanceRates::record(DraftKind kind, bool accepted) {
  Tally& tally = tallies_[kind.id()];
  tally = {tally.accepted * decay_ + (accepted ? 1 : 0), tally.drafted * decay_ + 1};
}

void AcceptanceRates::age_model_rates() {
  for (Tally& tally : std::span(tallies_).first(kModelKinds))
    tally = {tally.accepted * decay_, tally.drafted * decay_};
}

}  // namespace sluice::engine
