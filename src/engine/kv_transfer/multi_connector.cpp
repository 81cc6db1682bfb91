#include "engine/kv_transfer/multi_connector.h"

#include <algorithm>
#include <mutex>

namespace sluice::engine {
namespace {

using Status = KvConnector::Status;
using Loaded = std::function<void(Status, std::vector<std::byte>)>;

// Tries `left` from its back. `worst` is the gravest failure so far.
void load_from(std::vector<KvConnector*> left, const Digest& key, size_t bytes, Status worst, Loaded done) {
  if (left.empty()) return done(worst, {});
  KvConnector* const next = left.back();
  left.pop_back();
  next->load(key, bytes,
             [left = std::move(left), next, key, bytes, worst, done = std::move(done)](
                 Status status, std::vector<std::byte> payload) mutable {
               if (status == Status::kLoaded) return done(status, std::move(payload));
               if (status == Status::kDamaged) next->discard(key);
               if (worst == Status::kMissing || status == Status::kDamaged) worst = status;
               load_from(std::move(left), key, bytes, worst, std::move(done));
             });
}

}  // namespace

// One that finishes its loads may still pass them on to those after it.
MultiConnector::~MultiConnector() {
  for (std::shared_ptr<KvConnector>& part : parts_) part.reset();
}

void MultiConnector::match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) {
  if (parts_.empty()) return done(std::vector<bool>(keys.size()));
  struct Answers {
    std::mutex mutex;
    std::vector<bool> stored;
    size_t missing = 0;
    std::function<void(std::vector<bool>)> done;
  };
  const auto answers = std::make_shared<Answers>();
  answers->stored.resize(keys.size());
  answers->missing = parts_.size();
  answers->done = std::move(done);
  for (const std::shared_ptr<KvConnector>& part : parts_) {
    part->match(keys, [answers](const std::vector<bool>& stored) {
      const std::lock_guard lock(answers->mutex);
      for (size_t index = 0; index < stored.size(); ++index) {
        if (stored[index]) answers->stored[index] = true;
      }
      if (--answers->missing == 0) answers->done(std::move(answers->stored));
    });
  }
}

void MultiConnector::load(const Digest& key, size_t bytes, Loaded done) {
  std::vector<KvConnector*> left(parts_.size());
  std::ranges::transform(parts_, left.rbegin(), [](const auto& part) { return part.get(); });
  load_from(std::move(left), key, bytes, Status::kMissing, std::move(done));
}

void MultiConnector::save(const Digest& key, std::vector<std::byte> payload) {
  if (parts_.empty()) return;
  for (size_t index = parts_.size() - 1; index > 0; --index) parts_[index]->save(key, payload);
  parts_.front()->save(key, std::move(payload));
}

bool MultiConnector::renew(const Digest& key) {
  bool all_have_it = true;
  for (const std::shared_ptr<KvConnector>& part : parts_) all_have_it = part->renew(key) && all_have_it;
  return all_have_it;
}

void MultiConnector::discard(const Digest& key) {
  for (const std::shared_ptr<KvConnector>& part : parts_) part->discard(key);
}

void MultiConnector::clear(const Digest& model) {
  for (const std::shared_ptr<KvConnector>& part : parts_) part->clear(model);
}

bool MultiConnector::can_hold(size_t records, uint64_t bytes) const {
  return std::ranges::any_of(parts_, [&](const auto& part) { return part->can_hold(records, bytes); });
}

bool MultiConnector::is_backed_up() const {
  return std::ranges::any_of(parts_, [](const auto& part) { return part->is_backed_up(); });
}

void MultiConnector::flush() {
  for (const std::shared_ptr<KvConnector>& part : parts_) part->flush();
}

}  // namespace sluice::engine
