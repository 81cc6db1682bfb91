#include "engine/kv_transfer/remote/valkey_connector.h"

#include <algorithm>
#include <fstream>
#include <future>
#include <set>

#include "engine/kv_transfer/remote/valkey_client.h"
#include "sluice/error.h"

namespace sluice::engine {
namespace {

constexpr int kDefaultPort = 6379;
constexpr size_t kMaxQueuedBytes = size_t{128} << 20;
// Beyond this many, all are forgotten, and some records are then saved a second time.
constexpr size_t kMaxKnownKeys = size_t{1} << 18;

// Its first line.
std::string read_password(const std::filesystem::path& file) {
  if (file.empty()) return {};
  std::string line;
  std::ifstream in(file);
  std::getline(in, line);
  if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
  if (line.ends_with('\r')) line.pop_back();
  if (line.empty()) {
    throw ConfigError("valkey_password_file is " + file.string() +
                      ", which cannot be read or has an empty first line");
  }
  return line;
}

ValkeyOptions valkey_options(const KvTransferConfig& config) {
  std::string_view url = config.valkey_url;
  if (url.find('@') != std::string_view::npos)
    throw ConfigError("valkey_url must hold no password; use valkey_username and valkey_password_file");
  const bool has_scheme = url.starts_with("valkey://") || url.starts_with("redis://");
  if (has_scheme) url.remove_prefix(url.find("://") + 3);
  const size_t slash = std::min(url.find('/'), url.size());
  const std::optional<Address> address = parse_address(url.substr(0, slash), kDefaultPort);
  const std::string_view database = url.substr(std::min(slash + 1, url.size()));
  if (!has_scheme || !address || database.find_first_not_of("0123456789") != std::string_view::npos)
    throw ConfigError("valkey_url must be valkey://HOST[:PORT][/DATABASE], but is " + config.valkey_url);
  if (!config.valkey_username.empty() && config.valkey_password_file.empty())
    throw ConfigError("valkey_username needs valkey_password_file");
  return {*address,
          std::string(database),
          config.valkey_username,
          read_password(config.valkey_password_file),
          config.timeout_seconds,
          config.valkey_ttl_seconds};
}

// Writes have a connection and a thread of their own, so that no request waits behind them.
class ValkeyConnector final : public RemoteConnector {
 public:
  ValkeyConnector(const ValkeyOptions& options, bool writes)
      : RemoteConnector("Valkey at " + options.address.text(),
                        [options] { return std::make_unique<ValkeyClient>(options); }),
        writes_(writes),
        client_("save KV blocks to Valkey at " + options.address.text(),
                [options] { return std::make_unique<ValkeyClient>(options); }) {
    writer_.post(block_sigpipe);
    // So that a wrong address or password is logged at start-up.
    RemoteConnector::match(std::vector<Digest>(1), [](const std::vector<bool>& /*stored*/) {});
  }

  ~ValkeyConnector() override { stop_reading(); }

  void match(std::vector<Digest> keys, std::function<void(std::vector<bool>)> done) override {
    if (clears_ > 0) return done(std::vector<bool>(keys.size()));
    RemoteConnector::match(std::move(keys), std::move(done));
  }

  void load(const Digest& key, size_t bytes,
            std::function<void(Status, std::vector<std::byte>)> done) override {
    RemoteConnector::load(key, bytes,
                          [this, key, done = std::move(done)](Status status, std::vector<std::byte> payload) {
                            if (status == Status::kLoaded) {
                              const std::lock_guard lock(mutex_);
                              remember(key);
                            }
                            done(status, std::move(payload));
                          });
  }

  void save(const Digest& key, std::vector<std::byte> payload) override {
    const std::lock_guard lock(mutex_);
    if (takes_writes() && remember(key)) enqueue({RecordWrite::Action::kSave, key, std::move(payload)});
  }

  bool renew(const Digest& key) override {
    if (!writes_) return true;
    const std::lock_guard lock(mutex_);
    if (!known_.contains(key)) return false;
    if (takes_writes()) enqueue({RecordWrite::Action::kRenew, key});
    return true;
  }

  void discard(const Digest& key) override {
    const std::lock_guard lock(mutex_);
    known_.erase(key);
    if (takes_writes()) enqueue({RecordWrite::Action::kDiscard, key});
  }

  void clear(const Digest& model) override {
    if (!writes_) return;
    const std::lock_guard lock(mutex_);
    known_.clear();
    ++clears_;
    ++epoch_;
    writer_.post([this, model] {
      client_.run([&](ValkeyClient& client) { client.clear(model); });
      --clears_;
    });
  }

  bool can_hold(size_t /*records*/, uint64_t /*bytes*/) const override { return takes_writes(); }
  // What cannot be written is dropped, and must not hold up the stores beside this one.
  bool is_backed_up() const override { return queued_bytes_ >= kMaxQueuedBytes && !client_.is_down(); }

  void flush() override {
    const auto reached = std::make_shared<std::promise<void>>();
    writer_.post([reached] { reached->set_value(); });
    reached->get_future().wait();
  }

 private:
  bool takes_writes() const { return writes_ && client_.is_worth_trying() && !is_overfull(); }
  bool is_overfull() const { return queued_bytes_ >= kMaxQueuedBytes && client_.is_down(); }

  // These two need the mutex. False if the key was known.
  bool remember(const Digest& key) {
    if (known_.size() >= kMaxKnownKeys) known_.clear();
    return known_.insert(key).second;
  }

  void enqueue(RecordWrite write) {
    queued_bytes_ += sizeof write + write.payload.size();
    queue_.emplace_back(epoch_, std::move(write));
    writer_.post([this, epoch = epoch_] { write_batch(epoch); });
  }

  // Takes no write that must follow a later `clear`.
  void write_batch(uint64_t epoch) {
    std::vector<RecordWrite> batch;
    size_t bytes = 0;
    std::unique_lock lock(mutex_);
    for (; !queue_.empty() && queue_.front().first <= epoch && bytes < kBatchBytes &&
           batch.size() < kMaxBatchRecords;
         queue_.pop_front()) {
      batch.push_back(std::move(queue_.front().second));
      bytes += sizeof(RecordWrite) + batch.back().payload.size();
    }
    if (batch.empty()) return;
    lock.unlock();
    std::vector<Digest> gone;
    const bool succeeded =
        client_.is_worth_trying() && client_.run([&](ValkeyClient& client) { gone = client.write(batch); });
    lock.lock();
    queued_bytes_ -= bytes;
    // A server that failed may come back empty.
    if (!succeeded) known_.clear();
    for (const Digest& key : gone) known_.erase(key);
  }

  const bool writes_;
  Reconnecting<ValkeyClient> client_;
  std::mutex mutex_;
  std::set<Digest> known_;  // to be there, or queued
  uint64_t epoch_ = 0;      // counts the calls of `clear`
  std::deque<std::pair<uint64_t, RecordWrite>> queue_;
  std::atomic<size_t> queued_bytes_ = 0;
  std::atomic<int> clears_ = 0;  // that have yet to end
  WorkerPool writer_{1};         // last, so that its thread ends first
};

}  // namespace

std::shared_ptr<KvConnector> make_valkey_connector(const KvTransferConfig& config) {
  // With peers, the role is theirs alone.
  const bool only_reads = config.kv_connector == KvTransferConfig::Connector::kValkey &&
                          config.kv_role == KvTransferConfig::Role::kConsumer;
  return std::make_shared<ValkeyConnector>(valkey_options(config), !only_reads);
}

}  // namespace sluice::engine
