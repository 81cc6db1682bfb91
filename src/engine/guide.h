// Guided decoding: something outside the engine that decides which tokens are allowed, and when to stop.
#pragma once

#include <cstdint>
#include <span>

namespace sluice {

enum class Verdict { kGoOn, kStop, kFail };

// One for each sequence. The engine calls `mask` and then `accept` once for every generated token, in order,
// and never rolls it back. Calls never overlap each other or a call to the sequence's listener, but they may
// come from different threads. An exception from any of them fails that sequence alone.
class Guide {
 public:
  virtual ~Guide() = default;

  // Fills the grammar bitmask (bit `t % 32` of word `t / 32` allows token `t`) and returns true, or returns
  // false to allow every token. A mask of exactly one token forces it: the engine appends it without
  // sampling, and computes consecutive forced tokens in one step (jump-forward decoding).
  virtual bool mask(std::span<uint32_t> allowed) = 0;
  // Whether the next `mask` runs a grammar. It is then called on a worker thread, during the forward pass.
  virtual bool mask_is_costly() const { return false; }

  // How many of these next tokens the grammar allows. It changes nothing, and may be called before or after
  // `mask`. Too high a count only wastes the rows of a draft.
  virtual size_t validate(std::span<const int32_t> draft) const { return draft.size(); }

  // A logits processor, called between `mask` and `accept`. On a GPU it costs a copy of the row to the host,
  // so it is only called if `adjusts_logits` says so.
  virtual void adjust(std::span<float> /*logits*/) {}
  virtual bool adjusts_logits() const { return false; }

  // Sees every generated token. This is the one place where stop tokens and stop strings end a sequence.
  virtual Verdict accept(int32_t token) = 0;
};

}  // namespace sluice
