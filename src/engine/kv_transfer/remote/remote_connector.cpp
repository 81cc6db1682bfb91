#include "engine/kv_transfer/remote/remote_connector.h"

#include <algorithm>
#include <csignal>

namespace sluice::engine {

void block_sigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

RemoteConnector::RemoteConnector(const std::string& name, Reconnecting<RecordSource>::Connect connect)
    : name_(name), source_("read KV blocks from " + name, std::move(connect)) {
  reader_.post(block_sigpipe);
}

void RemoteConnector::match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) {
  if (source_.is_down()) {
    probe();
    return done(std::vector<bool>(keys.size()));
  }
  post([this, keys = std::move(keys), done = std::move(done)] {
    std::vector<bool> stored;
    const auto ask = [&](RecordSource& source) {
      while (stored.size() < keys.size()) {
        const std::span rest = std::span(keys).subspan(stored.size());
        const std::vector<bool> more = source.match(rest.first(std::min(rest.size(), kMaxBatchRecords)));
        stored.insert(stored.end(), more.begin(), more.end());
      }
    };
    if (source_.is_down() || !source_.run(ask)) stored.assign(keys.size(), false);
    done(std::move(stored));
  });
}

void RemoteConnector::load(const Digest& key, size_t bytes, Loaded done) {
  if (source_.is_down()) return done(Status::kUnavailable, {});
  {
    const std::lock_guard lock(mutex_);
    wanted_.emplace_back(RecordRead{key, bytes}, std::move(done));
  }
  post([this] { load_batch(); });
}

void RemoteConnector::post(std::function<void()> task) {
  ++open_tasks_;
  reader_.post([this, task = std::move(task)] {
    task();
    --open_tasks_;
  });
}

void RemoteConnector::probe() {
  if (!is_idle() || !source_.is_worth_trying()) return;
  post([this] { source_.run([](RecordSource& source) { source.match(std::vector<Digest>(1)); }); });
}

// Takes what has gathered since the last batch, which may be nothing.
void RemoteConnector::load_batch() {
  std::vector<RecordRead> reads;
  std::vector<Loaded> callbacks;
  {
    const std::lock_guard lock(mutex_);
    for (size_t bytes = 0; !wanted_.empty() && bytes < kBatchBytes && reads.size() < kMaxBatchRecords;
         wanted_.pop_front()) {
      bytes += wanted_.front().first.bytes;
      reads.push_back(std::move(wanted_.front().first));
      callbacks.push_back(std::move(wanted_.front().second));
    }
  }
  if (reads.empty()) return;
  const bool answered = !source_.is_down() && source_.run([&](RecordSource& source) { source.load(reads); });
  for (size_t index = 0; index < reads.size(); ++index) {
    const Status status = answered ? reads[index].status : Status::kUnavailable;
    if (status == Status::kDamaged && !std::exchange(has_seen_damage_, true))
      log::warning("a KV block from " + name_ + " is damaged; such blocks are computed again");
    callbacks[index](status, std::move(reads[index].payload));
  }
}

}  // namespace sluice::engine
