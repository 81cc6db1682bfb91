#include "engine/kv_transfer/remote/disaggregated_connector.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/available_memory.h"
#include "engine/kv_transfer/multi_connector.h"
#include "engine/kv_transfer/remote/peer_client.h"
#include "engine/kv_transfer/remote/peer_server.h"
#include "sluice/error.h"

namespace sluice::engine {
namespace {

// Each has a thread and a connection, and a subnet may have any number of addresses.
constexpr size_t kMaxPeers = 64;
constexpr size_t kMaxLoggedAddresses = 64;

std::vector<Address> listed_peers(const KvTransferConfig& config) {
  std::vector<Address> peers;
  for (const std::string& text : config.peers) {
    const std::optional<Address> peer = parse_address(text, KvTransferConfig().side_channel_port);
    if (!peer) {
      throw ConfigError("each of peers must be HOST[:PORT] or SUBNET/BITS[:PORT], but one is \"" + text +
                        "\"");
    }
    peers.push_back(*peer);
  }
  return peers;
}

class DisaggregatedConnector final : public MultiConnector {
 public:
  DisaggregatedConnector(const KvTransferConfig& config, std::vector<std::shared_ptr<KvConnector>> stores)
      : MultiConnector(std::move(stores)),
        listed_(listed_peers(config)),
        timeout_seconds_(config.timeout_seconds) {
    UcxWorker::open_library();
    if (config.kv_role != KvTransferConfig::Role::kProducer && listed_.empty()) {
      log::warning(
          "--kv-transfer-config lists no peers, so this server takes KV blocks from none; a decode server "
          "needs kv_connector_extra_config.peers");
    }
    if (!config.serves_peers()) return;
    const Address address{config.side_channel_host, config.side_channel_port};
    if (address.host.find_first_not_of("0.:") == std::string::npos) {
      throw ConfigError("--kv-side-channel-host must be an address that decode servers can reach, but is \"" +
                        address.host + "\"");
    }
    const uint64_t bytes = config.kv_buffer_size ? *config.kv_buffer_size : available_memory() / 8;
    buffer_ = std::make_shared<SendBuffer>(bytes);
    server_ = std::make_unique<PeerServer>(address, buffer_);
    log::info("decode servers can fetch KV blocks at " + address.text() + ", from a buffer of at most " +
              bytes_text(bytes));
  }

  void clear(const Digest& model) override {
    MultiConnector::clear(model);
    if (buffer_) buffer_->clear(model);
  }

  std::shared_ptr<KvConnector> for_request(const KvTransferParams& params) override {
    std::vector<std::shared_ptr<KvConnector>> all;
    if (params.do_remote_decode && buffer_) all.push_back(buffer_);
    if (std::shared_ptr<KvConnector> source = peer({params.remote_host, params.remote_port}))
      all.push_back(std::move(source));
    if (all.empty()) return nullptr;
    all.insert(all.end(), parts().begin(), parts().end());
    return std::make_shared<MultiConnector>(std::move(all));
  }

 private:
  // Null if it is not to be asked.
  std::shared_ptr<KvConnector> peer(const Address& address) {
    if (address.host.empty()) return nullptr;
    const std::string name = address.text();
    const std::lock_guard lock(mutex_);
    if (std::ranges::none_of(listed_, [&](const Address& one) { return covers(one, address); }))
      return pass_over(name, "is not in kv_connector_extra_config.peers");
    if (const auto found = peers_.find(name); found != peers_.end()) return found->second;
    if (peers_.size() >= kMaxPeers) {
      const auto unused = std::ranges::find_if(
          peers_, [](const auto& entry) { return entry.second.use_count() == 1 && entry.second->is_idle(); });
      if (unused == peers_.end()) return pass_over(name, "would be one peer too many");
      peers_.erase(unused);
    }
    return peers_[name] = std::make_shared<RemoteConnector>(
               "the prefill server " + name,
               [address, seconds = timeout_seconds_] { return connect_to_peer(address, seconds); });
  }

  std::nullptr_t pass_over(const std::string& name, const std::string& reason) {
    if (logged_.size() < kMaxLoggedAddresses && logged_.insert(name).second)
      log::warning("kv_transfer_params names " + name + ", which " + reason +
                   "; its prompts are computed here");
    return nullptr;
  }

  const std::vector<Address> listed_;
  const double timeout_seconds_;
  std::shared_ptr<SendBuffer> buffer_;  // null unless it is a producer, as is the next
  std::unique_ptr<PeerServer> server_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<RemoteConnector>> peers_;
  std::set<std::string> logged_;
};

}  // namespace

std::shared_ptr<KvConnector> make_disaggregated_connector(const KvTransferConfig& config,
                                                          std::vector<std::shared_ptr<KvConnector>> stores) {
  return std::make_shared<DisaggregatedConnector>(config, std::move(stores));
}

}  // namespace sluice::engine
