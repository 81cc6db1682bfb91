#include "engine/grammar_mask.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "base/cpu_count.h"

namespace sluice::engine {
namespace {

bool is_set(uint32_t word) { return word != 0; }

}  // namespace

std::span<const uint32_t> GrammarMask::bits() const {
  if (failure_) std::rethrow_exception(failure_);
  return is_constrained_ ? std::span<const uint32_t>(words_) : std::span<const uint32_t>();
}

std::optional<Token> GrammarMask::forced_token() const {
  const std::span<const uint32_t> words = bits();
  const auto word = std::ranges::find_if(words, is_set);
  if (word == words.end() || !std::has_single_bit(*word) || std::any_of(word + 1, words.end(), is_set)) {
    return std::nullopt;
  }
  return static_cast<Token>(word - words.begin()) * 32 + std::countr_zero(*word);
}

void GrammarMask::compute() noexcept {
  if (guide_ == nullptr) return;
  try {
    words_.resize((vocab_size_ + 31) / 32);
    is_constrained_ = guide_->mask(words_);
    if (vocab_size_ % 32 != 0) words_.back() &= (1U << vocab_size_ % 32) - 1;
    if (is_constrained_ && std::ranges::none_of(words_, is_set))
      throw std::runtime_error("the grammar allows no token");
  } catch (...) {
    failure_ = std::current_exception();
  }
}

MaskWorkers::MaskWorkers(std::function<void()> wake) : wake_(std::move(wake)), cores_(usable_cores()) {}

void MaskWorkers::request(GrammarMask& mask) {
  if (mask.state_ != GrammarMask::State::kInvalid) return;
  mask.is_costly_ = mask.guide_ != nullptr && mask.guide_->mask_is_costly();
  if (!mask.is_costly_) {
    mask.compute();
    mask.state_ = GrammarMask::State::kReady;
    return;
  }
  // The lock keeps the worker from ending the mask before it is counted, and a throw leaves it invalid.
  const std::lock_guard lock(mutex_);
  add_threads(pending_ + 1);
  pool_.post([this, &mask] { compute(mask); });
  mask.state_ = GrammarMask::State::kPending;
  ++pending_;
}

void MaskWorkers::wait(std::span<GrammarMask* const> masks, std::chrono::duration<double> patience) {
  std::unique_lock lock(mutex_);
  ready_.wait_for(lock, patience, [&] {
    while (!masks.empty() && !masks.front()->is_pending()) masks = masks.subspan(1);
    return masks.empty();
  });
}

bool MaskWorkers::mark_late(GrammarMask& mask) {
  const std::lock_guard lock(mutex_);
  if (!mask.is_pending()) return false;
  if (!std::exchange(mask.is_late_, true)) ++late_;
  add_threads(pending_);
  return true;
}

void MaskWorkers::wait_for_all() {
  std::unique_lock lock(mutex_);
  ready_.wait(lock, [this] { return pending_ == 0; });
}

void MaskWorkers::add_threads(int pending) {
  for (; threads_ < late_ + std::min(pending - late_, cores_); ++threads_) pool_.grow(1);
}

void MaskWorkers::compute(GrammarMask& mask) {
  mask.compute();
  std::unique_lock lock(mutex_);
  const bool was_late = std::exchange(mask.is_late_, false);
  late_ -= was_late ? 1 : 0;
  --pending_;
  mask.state_ = GrammarMask::State::kReady;  // the engine may destroy it from here on
  lock.unlock();
  ready_.notify_all();
  if (was_late && wake_) wake_();
}

}  // namespace sluice::engine
