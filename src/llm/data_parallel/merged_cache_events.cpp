#include "llm/data_parallel/merged_cache_events.h"

#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace sluice::llm {
namespace {

struct Merged {
  std::shared_ptr<engine::CacheObserver> observer;
  std::mutex mutex;
  std::unordered_map<uint64_t, int> holders;  // how many engines have each block
};

class EngineObserver final : public engine::CacheObserver {
 public:
  explicit EngineObserver(std::shared_ptr<Merged> merged) : merged_(std::move(merged)) {}
  ~EngineObserver() override { EngineObserver::on_cleared(); }

  void on_stored(uint64_t hash, std::optional<uint64_t> parent, std::span<const Token> tokens) override {
    const std::lock_guard lock(merged_->mutex);
    if (own_.insert(hash).second && ++merged_->holders[hash] == 1)
      merged_->observer->on_stored(hash, parent, tokens);
  }

  void on_removed(uint64_t hash) override {
    const std::lock_guard lock(merged_->mutex);
    if (own_.erase(hash) > 0) release(hash);
  }

  void on_cleared() override {
    const std::lock_guard lock(merged_->mutex);
    for (const uint64_t hash : std::exchange(own_, {})) release(hash);
  }

 private:
  void release(uint64_t hash) {
    if (--merged_->holders[hash] > 0) return;
    merged_->holders.erase(hash);
    merged_->observer->on_removed(hash);
  }

  const std::shared_ptr<Merged> merged_;
  std::unordered_set<uint64_t> own_;
};

}  // namespace

std::function<std::shared_ptr<engine::CacheObserver>()> merge_cache_events(
    std::shared_ptr<engine::CacheObserver> merged) {
  if (!merged) return {};
  const auto state = std::make_shared<Merged>();
  state->observer = std::move(merged);
  return [state] { return std::make_shared<EngineObserver>(state); };
}

}  // namespace sluice::llm
