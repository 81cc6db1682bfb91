// From the settings to the one KvConnector that a model's engines share.
#pragma once

#include <memory>

#include "engine/kv_transfer/kv_connector.h"
#include "engine/options.h"

namespace sluice::engine {

// Null if the settings name no store and no peers. Throws ConfigError for a fault in them, and
// std::runtime_error if a folder, a port or UCX cannot be had. A server that does not answer is only logged.
std::shared_ptr<KvConnector> make_kv_connector(const KvTransferConfig& config, const DiskCacheOptions& disk);

}  // namespace sluice::engine
