#include "llm/data_parallel/prefix_index.h"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <utility>

namespace sluice::llm {
namespace {

// A prefix that ends a whole block has its hash for a key. These are the other two kinds.
uint64_t turn_end_key(uint64_t prefix) { return prefix + 1; }
uint64_t next_block_has_turn_end_key(uint64_t prefix) { return prefix + 2; }

}  // namespace

PromptHashes::PromptHashes(const engine::Request& request) : is_chat(request.snapshot_hints.size() > 1) {
  size_t hash = std::hash<std::string>()(request.cache_salt);
  of_prefixes.reserve(request.prompt.size() + 1);
  of_prefixes.push_back(hash);
  for (const Token token : request.prompt) {
    boost::hash_combine(hash, token);
    of_prefixes.push_back(hash);
  }
  // The first of several hints is the end of the system prompt. The last token may merge with what follows.
  turn_ends.assign(request.snapshot_hints.begin() + (is_chat ? 1 : 0), request.snapshot_hints.end());
  turn_ends.push_back(static_cast<int>(request.prompt.size()) - 1);
  std::erase_if(turn_ends, [&](int end) { return end <= 0 || end >= std::ssize(of_prefixes); });
}

void PrefixIndex::add(const PromptHashes& prompt) {
  if (recent_.size() >= capacity_) older_ = std::exchange(recent_, {});
  const std::vector<uint64_t>& hashes = prompt.of_prefixes;
  for (size_t end = 0; end < hashes.size(); end += kBlockTokens) recent_.insert(hashes[end]);
  for (const int end : prompt.turn_ends) {
    recent_.insert(turn_end_key(hashes[end]));
    recent_.insert(next_block_has_turn_end_key(hashes[end - end % kBlockTokens]));
  }
}

int PrefixIndex::continued_tokens(const PromptHashes& prompt) const {
  const std::vector<uint64_t>& hashes = prompt.of_prefixes;
  const auto length = static_cast<int>(hashes.size()) - 1;
  int in_blocks = 0;
  int turn_end = 0;
  for (int start = 0; start <= length && has(hashes[start]); start += kBlockTokens) {
    in_blocks = start;
    if (!has(next_block_has_turn_end_key(hashes[start]))) continue;
    for (int end = start; end <= std::min(length, start + kBlockTokens - 1); ++end) {
      if (has(turn_end_key(hashes[end]))) turn_end = end;
    }
  }
  // Plain text does not say where its turns end, so most of it being known must do.
  return prompt.is_chat || 2 * in_blocks < length ? turn_end : std::max(turn_end, in_blocks);
}

void PrefixIndex::clear() {
  recent_.clear();
  older_.clear();
}

}  // namespace sluice::llm
