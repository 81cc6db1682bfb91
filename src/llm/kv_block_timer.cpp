#include "llm/kv_block_timer.h"

#include <unordered_map>
#include <utility>

namespace sluice::llm {
namespace {

using engine::BlockEvent;

class KvBlockTimer final : public engine::CacheObserver {
 public:
  KvBlockTimer(StatLogger& logger, double sample, std::shared_ptr<CacheObserver> next)
      : logger_(logger), sample_(sample), next_(std::move(next)) {}

  void on_stored(uint64_t hash, std::optional<uint64_t> parent, std::span<const Token> tokens) override {
    if (next_) next_->on_stored(hash, parent, tokens);
  }

  void on_removed(uint64_t hash) override {
    if (next_) next_->on_removed(hash);
  }

  void on_cleared() override {
    blocks_.clear();
    if (next_) next_->on_cleared();
  }

  // The hash is uniform, so it chooses the sample.
  void on_block(BlockEvent event, uint64_t hash) override {
    if (static_cast<double>(hash >> 32) >= sample_ * 0x1p32) return;
    const Clock::time_point now = Clock::now();
    if (event == BlockEvent::kStored) {
      blocks_[hash] = {now, now};
      return;
    }
    const auto found = blocks_.find(hash);
    if (found == blocks_.end()) return;
    const double idle = seconds(now - std::exchange(found->second.used, now));
    if (event == BlockEvent::kReused) {
      logger_.on_kv_block_time(KvBlockTime::kReuseGap, idle);
      return;
    }
    logger_.on_kv_block_time(KvBlockTime::kIdleBeforeEviction, idle);
    logger_.on_kv_block_time(KvBlockTime::kLifetime, seconds(now - found->second.stored));
    blocks_.erase(found);
  }

 private:
  struct Times {
    Clock::time_point stored;
    Clock::time_point used;
  };

  StatLogger& logger_;
  double sample_;
  std::shared_ptr<CacheObserver> next_;
  std::unordered_map<uint64_t, Times> blocks_;
};

}  // namespace

std::shared_ptr<engine::CacheObserver> make_kv_block_timer(StatLogger& logger, double sample,
                                                           std::shared_ptr<engine::CacheObserver> next) {
  logger.enable_kv_block_times();
  return std::make_shared<KvBlockTimer>(logger, sample, std::move(next));
}

}  // namespace sluice::llm
