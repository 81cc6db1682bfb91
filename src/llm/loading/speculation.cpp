#include "llm/loading/speculation.h"

#include <algorithm>

namespace sluice::llm {
namespace {

constexpr int kModelTokens = 5;
constexpr int kNgramTokens = 5;
constexpr int kNgramMinMatch = 2;
constexpr int kSuffixTokens = 31;

}  // namespace

engine::SpeculationOptions speculation_options(const SpeculativeConfig& config, const SchedulerHints& hints) {
  using enum SpeculativeConfig::Method;
  // Where drafts can change a reply, they must be asked for.
  if (config.method == kNone || (config.method == kAuto && !hints.is_batch_invariant)) return {};
  const std::optional<int> tokens = config.num_speculative_tokens;
  engine::LookupOptions lookup{.max_tokens = kSuffixTokens,
                               .min_match = config.prompt_lookup_min.value_or(1),
                               .corpus_tokens = config.suffix_decoding_corpus_tokens,
                               .max_cached_requests = config.suffix_decoding_max_cached_requests};
  lookup.max_match = std::max(lookup.min_match, config.suffix_decoding_max_tree_depth);
  if (config.method == kNgram) {
    lookup.max_tokens = tokens.value_or(kNgramTokens);
    lookup.min_match = config.prompt_lookup_min.value_or(
        std::min(kNgramMinMatch, config.prompt_lookup_max.value_or(kNgramMinMatch)));
    lookup.corpus_tokens = 0;
  } else if (config.method == kSuffix || config.method == kAuto) {
    lookup.max_tokens = tokens.value_or(kSuffixTokens);
  }
  if (config.prompt_lookup_max == 0) lookup.max_tokens = 0;
  const bool has_model = config.method != kNgram && config.method != kSuffix;
  return {.num_speculative_tokens = has_model ? tokens.value_or(kModelTokens) : 0, .lookup = lookup};
}

}  // namespace sluice::llm
