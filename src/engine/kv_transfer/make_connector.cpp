#include "engine/kv_transfer/make_connector.h"

#include "engine/kv_transfer/disk_connector.h"
#include "engine/kv_transfer/multi_connector.h"
#include "engine/kv_transfer/remote/disaggregated_connector.h"
#include "engine/kv_transfer/remote/valkey_connector.h"

namespace sluice::engine {

std::shared_ptr<KvConnector> make_kv_connector(const KvTransferConfig& config, const DiskCacheOptions& disk) {
  std::vector<std::shared_ptr<KvConnector>> stores;
  if (!disk.directory.empty()) stores.push_back(std::make_shared<DiskConnector>(disk));
  if (!config.valkey_url.empty()) stores.push_back(make_valkey_connector(config));
  if (config.kv_connector == KvTransferConfig::Connector::kNixl)
    return make_disaggregated_connector(config, std::move(stores));
  if (stores.size() > 1) return std::make_shared<MultiConnector>(std::move(stores));
  return stores.empty() ? nullptr : stores.front();
}

}  // namespace sluice::engine
