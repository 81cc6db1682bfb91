// A decode server's end: one connection to a prefill server.
#pragma once

#include <memory>

#include "engine/kv_transfer/remote/address.h"
#include "engine/kv_transfer/remote/remote_connector.h"

namespace sluice::engine {

// Its methods throw once the peer has been silent for `timeout_seconds`.
std::unique_ptr<RecordSource> connect_to_peer(const Address& address, double timeout_seconds);

}  // namespace sluice::engine
