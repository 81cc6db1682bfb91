#include "api/kv_transfer_params.h"

#include "api/hosted_tools.h"

namespace sluice::api {

KvTransferParams read_kv_transfer_params(const Field& body) {
  constexpr size_t kMaxHostBytes = 255;
  const Field given = body["kv_transfer_params"];
  KvTransferParams params{.do_remote_decode = given["do_remote_decode"].boolean().value_or(false)};
  if (given["do_remote_prefill"].boolean().value_or(false)) {
    const Field host = given["remote_host"];
    params.remote_host = host.required().text();
    if (params.remote_host.empty() || params.remote_host.size() > kMaxHostBytes)
      host.refuse("a host's name or IP address");
    params.remote_port = *given["remote_port"].required().integer(1, UINT16_MAX);
  }
  // Blocks are named by their content, so vLLM's ids of engines, requests and blocks say nothing more.
  if (given) given.mark_read();
  return params;
}

void read_prompt_token_ids(const Field& body, GenerateRequest& request) {
  const Field given = body["kv_transfer_params"]["prompt_token_ids"];
  const auto* chat =
      request.inputs.size() == 1 ? std::get_if<Conversation>(&request.inputs.front()) : nullptr;
  if (!given || chat == nullptr || !request.prompt_token_ids.empty()) return;
  // Tokens hold neither an image nor the prompt's own text, and a hosted tool's next turn is rendered anyway.
  if (!chat->images.empty() || request.wants_transcript || offers_hosted_tools(request)) return;
  if (body["echo"].boolean().value_or(false)) return;
  request.prompt_token_ids = given.token_ids();
  if (request.prompt_token_ids.empty()) given.refuse("an array of at least one token id");
}

json::object kv_transfer_reply(const KvTransferConfig& config) {
  return {{"do_remote_prefill", true},
          {"do_remote_decode", false},
          {"remote_host", config.side_channel_host},
          {"remote_port", config.side_channel_port}};
}

}  // namespace sluice::api
