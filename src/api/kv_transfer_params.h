// `kv_transfer_params`, which a router carries from a prefill server's reply to a decode server's request.
#pragma once

#include "api/field.h"
#include "sluice/generate_request.h"
#include "sluice/kv_transfer.h"

namespace sluice::api {

KvTransferParams read_kv_transfer_params(const Field& body);
// Gives a chat the prompt that the prefill server has rendered for it, if the body has that.
void read_prompt_token_ids(const Field& body, GenerateRequest& request);

// What tells a decode server to fetch the prompt's blocks from this server.
json::object kv_transfer_reply(const KvTransferConfig& config);

}  // namespace sluice::api
