// A Valkey server, through which replicas share prefixes.
#pragma once

#include <memory>

#include "engine/kv_transfer/kv_connector.h"
#include "sluice/kv_transfer.h"

namespace sluice::engine {

// Throws ConfigError. It connects in the background, and again whenever it must.
std::shared_ptr<KvConnector> make_valkey_connector(const KvTransferConfig& config);

}  // namespace sluice::engine
