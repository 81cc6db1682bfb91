#include "engine/kv_transfer/remote/send_buffer.h"

#include <algorithm>

#include "base/available_memory.h"
#include "base/log.h"

namespace sluice::engine {

SendBuffer::Payload SendBuffer::find(const Digest& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : found->second.payload;
}

bool SendBuffer::has_only_other_models(const Digest& key) const {
  const std::lock_guard lock(mutex_);
  const auto first = first_of_model(key);
  return !entries_.empty() && (first == entries_.end() || !same_model(first->first, key));
}

void SendBuffer::match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) {
  std::vector<bool> stored(keys.size());
  for (size_t index = 0; index < keys.size(); ++index) stored[index] = find(keys[index]) != nullptr;
  done(std::move(stored));
}

void SendBuffer::load(const Digest& key, size_t bytes,
                      std::function<void(Status, std::vector<std::byte>)> done) {
  const Payload payload = find(key);
  if (!payload || payload->size() != bytes) return done(Status::kMissing, {});
  done(Status::kLoaded, *payload);
}

void SendBuffer::save(const Digest& key, std::vector<std::byte> payload) {
  const std::lock_guard lock(mutex_);
  if (entries_.contains(key)) return;
  total_bytes_ += payload.size();
  entries_[key] = {std::make_shared<const std::vector<std::byte>>(std::move(payload)),
                   by_age_.insert(by_age_.end(), key)};
  while (total_bytes_ > max_bytes_) erase(entries_.find(by_age_.front()));
}

bool SendBuffer::renew(const Digest& key) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  if (found != entries_.end()) by_age_.splice(by_age_.end(), by_age_, found->second.age);
  return found != entries_.end();
}

void SendBuffer::discard(const Digest& key) {
  const std::lock_guard lock(mutex_);
  if (const auto found = entries_.find(key); found != entries_.end()) erase(found);
}

void SendBuffer::clear(const Digest& model) {
  const std::lock_guard lock(mutex_);
  auto entry = first_of_model(model);
  while (entry != entries_.end() && same_model(entry->first, model)) entry = erase(entry);
}

bool SendBuffer::can_hold(size_t /*records*/, uint64_t bytes) const {
  if (bytes > max_bytes_ && !has_warned_.exchange(true)) {
    log::warning("a prompt's KV blocks take more than kv_buffer_size, which is " + bytes_text(max_bytes_) +
                 "; the decode server computes the rest");
  }
  return bytes <= max_bytes_;
}

SendBuffer::Entries::const_iterator SendBuffer::first_of_model(const Digest& key) const {
  Digest lowest{};
  std::copy_n(key.begin(), kModelIdBytes, lowest.begin());
  return entries_.lower_bound(lowest);
}

SendBuffer::Entries::const_iterator SendBuffer::erase(Entries::const_iterator entry) {
  total_bytes_ -= entry->second.payload->size();
  by_age_.erase(entry->second.age);
  return entries_.erase(entry);
}

}  // namespace sluice::engine
