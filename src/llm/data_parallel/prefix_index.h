// What one engine of several is likely to have cached, judged from the prompts that it was sent.
#pragma once

#include <cstdint>
#include <unordered_set>
#include <vector>

#include "engine/request.h"

namespace sluice::llm {

// A collision only sends a request to the wrong engine, which computes it as well as any.
struct PromptHashes {
  explicit PromptHashes(const engine::Request& request);

  std::vector<uint64_t> of_prefixes;  // by length, with the cache salt
  std::vector<int> turn_ends;         // the lengths that only the same conversation will share
  bool is_chat = false;
};

class PrefixIndex {
 public:
  // It remembers at least the latest `blocks`, and at most twice as many.
  explicit PrefixIndex(size_t blocks) : capacity_(blocks) {}

  void add(const PromptHashes& prompt);
  // How many tokens of an earlier prompt this one continues; 0 if it starts a conversation. A system prompt
  // does not count, since following it would send every agent of one kind to the same engine.
  int continued_tokens(const PromptHashes& prompt) const;
  void clear();

 private:
  bool has(uint64_t key) const { return recent_.contains(key) || older_.contains(key); }

  size_t capacity_;
  std::unordered_set<uint64_t> recent_;
  std::unordered_set<uint64_t> older_;
};

}  // namespace sluice::llm
