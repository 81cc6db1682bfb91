// Disaggregated prefill: a decode server fetches a prompt's blocks from the prefill server that its request
// names.
#pragma once

#include <memory>
#include <vector>

#include "engine/kv_transfer/kv_connector.h"

namespace sluice::engine {

// It is `stores` to any request without kv_transfer_params. Throws as make_kv_connector does.
std::shared_ptr<KvConnector> make_disaggregated_connector(const KvTransferConfig& config,
                                                          std::vector<std::shared_ptr<KvConnector>> stores);

}  // namespace sluice::engine
