#include "server/cache_events.h"

#include <fmt/core.h>

#include <chrono>
#include <deque>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/log.h"
#include "server/zeromq.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

// Boost.JSON writes no MessagePack.
using Packable = nlohmann::ordered_json;

// What happens within this time goes into one message.
constexpr std::chrono::milliseconds kPeriod{10};
// The replay buffer's bound, beside its count of messages.
constexpr size_t kMaxKeptBytes = size_t{64} << 20;
// Routers score by medium, and this is the one that they take for "ready to use".
constexpr const char* kMedium = "GPU";

struct Event {
  enum class Kind { kStored, kRemoved, kCleared };

  Kind kind;
  std::vector<uint64_t> hashes;
  std::optional<uint64_t> parent;
  std::vector<Token> tokens;
};

Packable describe(const Event& event) {
  if (event.kind == Event::Kind::kCleared) return {{"type", "AllBlocksCleared"}};
  if (event.kind == Event::Kind::kRemoved)
    return {{"type", "BlockRemoved"}, {"block_hashes", event.hashes}, {"medium", kMedium}};
  return {{"type", "BlockStored"},
          {"block_hashes", event.hashes},
          {"parent_block_hash", event.parent ? Packable(*event.parent) : Packable()},
          {"token_ids", event.tokens},
          {"block_size", kBlockTokens},
          {"lora_id", nullptr},
          {"medium", kMedium},
          {"lora_name", nullptr}};
}

std::string payload(const std::vector<Event>& events) {
  Packable described = Packable::array();
  for (const Event& event : events) described.push_back(describe(event));
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::string bytes;
  Packable::to_msgpack(Packable::array({now.count(), std::move(described), /*rank=*/0}), bytes);
  return bytes;
}

// Big-endian, so that these order as their numbers do.
std::string number_frame(uint64_t number) {
  std::string frame;
  for (int shift = 56; shift >= 0; shift -= 8) frame += static_cast<char>(number >> shift);
  return frame;
}

// vLLM's rule.
bool binds_by_default(std::string_view endpoint) {
  return endpoint.find('*') != std::string_view::npos || endpoint.find("::") != std::string_view::npos ||
         endpoint.starts_with("ipc://");
}

class Publisher final : public engine::CacheObserver {
 public:
  Publisher(const api::Field& config, const std::string& endpoint)
      : topic_(config["topic"].text()),
        max_waiting_(config["max_queue_size"].integer(1).value_or(100000)),
        max_kept_(config["buffer_steps"].integer(1, INT_MAX / 4).value_or(10000)),
        socket_(ZmqSocket::Kind::kPublisher, endpoint,
                config["bind"].boolean().value_or(binds_by_default(endpoint)),
                config["hwm"].integer(0).value_or(100000)) {
    if (const api::Field replay = config["replay_endpoint"])
      replay_.emplace(ZmqSocket::Kind::kRouter, std::string(replay.text()), true, 2 * (max_kept_ + 1));
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }

  // The cache ends with its model, which routers must hear when that sleeps or is swapped out.
  ~Publisher() override { on_cleared(); }

  void on_stored(uint64_t hash, std::optional<uint64_t> parent, std::span<const Token> tokens) override {
    const std::lock_guard lock(mutex_);
    if (!follows(Event::Kind::kStored) || waiting_.back().hashes.back() != parent)
      add({.kind = Event::Kind::kStored, .parent = parent});
    waiting_.back().hashes.push_back(hash);
    waiting_.back().tokens.insert(waiting_.back().tokens.end(), tokens.begin(), tokens.end());
  }

  void on_removed(uint64_t hash) override {
    const std::lock_guard lock(mutex_);
    if (!follows(Event::Kind::kRemoved)) add({Event::Kind::kRemoved});
    waiting_.back().hashes.push_back(hash);
  }

  void on_cleared() override {
    const std::lock_guard lock(mutex_);
    add({Event::Kind::kCleared});
  }

 private:
  bool follows(Event::Kind kind) const { return !waiting_.empty() && waiting_.back().kind == kind; }

  // The engine cannot wait for room. A router that is told to forget loses hits, but expects no false ones.
  void add(Event event) {
    if (std::ssize(waiting_) >= max_waiting_) waiting_ = {{Event::Kind::kCleared}};
    waiting_.push_back(std::move(event));
  }

  void run(const std::stop_token& stop) {
    for (bool is_last = false; !is_last;) {
      std::this_thread::sleep_for(kPeriod);
      is_last = stop.stop_requested();
      std::vector<Event> events;
      {
        const std::lock_guard lock(mutex_);
        events.swap(waiting_);
      }
      if (!events.empty()) publish(payload(events));
      if (replay_) answer_replay();
    }
  }

  void publish(std::string bytes) {
    std::string number = number_frame(next_number_++);
    socket_.send({topic_, number, bytes});
    if (!replay_) return;
    kept_bytes_ += bytes.size();
    kept_.emplace_back(std::move(number), std::move(bytes));
    for (; std::ssize(kept_) > max_kept_ || kept_bytes_ > kMaxKeptBytes; kept_.pop_front())
      kept_bytes_ -= kept_.front().second.size();
  }

  // A request is the peer, an empty frame and the first number that it wants.
  void answer_replay() {
    const std::vector<std::string> request = replay_->receive();
    if (request.size() != 3 || request[2].size() != sizeof(uint64_t)) return;
    for (const auto& [number, bytes] : kept_) {
      if (number >= request[2]) replay_->send({request[0], "", topic_, number, bytes});
    }
    replay_->send({request[0], "", "", number_frame(UINT64_MAX), ""});
  }

  const std::string topic_;
  const int max_waiting_;
  const int max_kept_;

  std::mutex mutex_;
  std::vector<Event> waiting_;

  // The thread's alone.
  ZmqSocket socket_;
  std::optional<ZmqSocket> replay_;
  uint64_t next_number_ = 0;
  std::deque<std::pair<std::string, std::string>> kept_;
  size_t kept_bytes_ = 0;

  std::jthread thread_;
};

}  // namespace

std::shared_ptr<engine::CacheObserver> make_cache_event_publisher(const api::Field& config) {
  if (!config) return nullptr;
  const bool is_null = config["publisher"] && config["publisher"].one_of({"null", "zmq"}) == "null";
  if (is_null || !config["enable_kv_cache_events"].boolean().value_or(false)) {
    log::info(fmt::format("{}: no events are sent without enable_kv_cache_events and the zmq publisher",
                          config.path()));
    return nullptr;
  }
  const std::string endpoint(config["endpoint"] ? config["endpoint"].text() : "tcp://*:5557");
  try {
    auto publisher = std::make_shared<Publisher>(config, endpoint);
    log::warning(
        fmt::format("cache events go to {} with no key, and they hold the prompts' tokens", endpoint));
    return publisher;
  } catch (const RequestError&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("{}: {}", config.path(), error.what()));
  }
}

}  // namespace sluice::server
