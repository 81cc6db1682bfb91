// The engine's one hook: something outside it that decides what may come next and when to stop.
#pragma once

#include <cstdint>
#include <span>

namespace sluice {

enum class Verdict { kGoOn, kStop, kFail };

// One for each sequence, called on the engine thread: `mask` and then `accept`, once for every generated
// token, in order. It is never rolled back. An exception from either fails that sequence alone.
class Guide {
 public:
  virtual ~Guide() = default;

  // Fills `allowed` (bit `t % 32` of word `t / 32` for token `t`, over the model's vocabulary) and returns
  // true, or returns false to leave this step unconstrained. A mask of exactly one token forces it: the
  // engine accepts it without running the model, and computes a run of such tokens in one step.
  virtual bool mask(std::span<uint32_t> allowed) = 0;

  // May change the logits that the next token will be drawn from. It is called before `mask`.
  virtual void adjust(std::span<float> /*logits*/) {}

  // Sees every sampled token, a final stop token too.
  virtual Verdict accept(int32_t token) = 0;
};

}  // namespace sluice
