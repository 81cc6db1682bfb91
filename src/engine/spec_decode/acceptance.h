// Measured acceptance rates, for each kind of draft token.
#pragma once

#include <array>

#include "engine/spec_decode/suffix_lookup.h"

namespace sluice::engine {

// Draft tokens that are about equally likely to be accepted, if those before them were.
class DraftKind {
 public:
  static constexpr int kCount = 39;

  // Both are for the token at `index` of a draft.
  static DraftKind of_lookup(const LookupDraft& draft, int index);
  static DraftKind of_model(int index);

  int id() const { return id_; }
  // The rate that is assumed until one is measured.
  double prior() const;

 private:
  explicit DraftKind(int id) : id_(id) {}

  int id_;
};

// Moving averages, each over about the last `window` tokens of its kind.
class AcceptanceRates {
 public:
  explicit AcceptanceRates(int window) : decay_(1 - 1.0 / window) {}

  // `prior` counts as a few measurements.
  double rate(DraftKind kind, double prior) const;
  void record(DraftKind kind, bool accepted);
  // A model that does not draft is not measured. This lets its rates return to the prior, so that it is tried
  // again.
  void age_model_rates();

 private:
  struct Tally {
    double accepted = 0;
    double drafted = 0;
  };

  double decay_;
  std::array<Tally, DraftKind::kCount> tallies_{};
};

}  // namespace sluice::engine
