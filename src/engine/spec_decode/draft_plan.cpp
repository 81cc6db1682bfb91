#include "engine/spec_decode/draft_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

namespace sluice::engine {
namespace {

// Sets the lengths for the sources in `choices`, and returns the logarithm of the speed-up.
double choose_lengths(std::span<const DraftChances> sequences, const DraftCost& cost,
                      std::vector<DraftChoice>& choices) {
  struct Row {
    size_t sequence;
    int length;   // of the draft that ends with it
    double gain;  // in the logarithm of its sequence's expected tokens; it falls along a draft
  };
  std::vector<Row> rows;
  for (size_t i = 0; i < sequences.size(); ++i) {
    double expected = 1;
    int length = 0;
    for (const double chance : choices[i].is_from_model ? sequences[i].model : sequences[i].lookup) {
      rows.push_back({i, ++length, std::log1p(chance / expected)});
      expected += chance;
    }
  }
  std::ranges::sort(rows, {}, [](const Row& row) { return std::tuple(-row.gain, row.length, row.sequence); });

  double gain = 0;
  double best = 0;
  int best_count = 0;
  int count = 0;
  int passes = 0;
  for (const Row& row : rows) {
    gain += row.gain;
    if (choices[row.sequence].is_from_model) passes = std::max(passes, row.length);
    const double speed_up = gain / static_cast<double>(sequences.size()) - std::log(cost(++count, passes));
    if (speed_up <= best) continue;
    best = speed_up;
    best_count = count;
  }
  for (const Row& row : std::span(rows).first(best_count)) choices[row.sequence].length = row.length;
  return best;
}

double sum(const std::vector<double>& values) { return std::reduce(values.begin(), values.end()); }

}  // namespace

// A pass of the model serves all sequences at once, so it is used either by all that it suits or by none.
std::vector<DraftChoice> plan_drafts(std::span<const DraftChances> sequences, const DraftCost& cost) {
  std::vector<DraftChoice> lookup_only(sequences.size());
  std::vector<DraftChoice> mixed(sequences.size());
  for (size_t i = 0; i < sequences.size(); ++i)
    mixed[i].is_from_model = sum(sequences[i].model) > sum(sequences[i].lookup);
  const double speed_up = choose_lengths(sequences, cost, lookup_only);
  const bool uses_model = std::ranges::any_of(mixed, &DraftChoice::is_from_model);
  return uses_model && choose_lengths(sequences, cost, mixed) > speed_up ? mixed : lookup_only;
}

}  // namespace sluice::engine
