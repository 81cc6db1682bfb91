// `kv_transfer_params`, which a router carries from a prefill server's reply to a decode server's request.
#pragma once

#include "api/field.h"
#include "sluice/kv_transfer.h"

namespace sluice::api {

KvTransferParams read_kv_transfer_params(const Field& body);

// What tells a decode server to fetch the prompt's blocks from this server.
json::object kv_transfer_reply(const KvTransferConfig& config);

}  // namespace sluice::api
