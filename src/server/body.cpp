#include "server/body.h"

#include "api/kv_transfer_params.h"
#include "api/parameters.h"

namespace sluice::server {

Body::Body(const RouteContext& http)
    : Body(http, api::parse_object(std::exchange(http.request.body, {}), "the body")) {}

Body::Body(const RouteContext& http, api::json::object fields)
    : http_(http), value_(std::move(fields)), field(value_, reads_) {
  SelectedModel selected = http.serving.select_model(field);
  context = std::move(selected.context);
  context.request_id = http.request.header("x-request-id");
  adapter = std::move(selected.adapter);
  // As in vLLM, a gateway can set the priority without rewriting the body.
  if (const std::string_view priority = http.request.header("x-vllm-priority"); !priority.empty())
    value_.as_object()["priority"] = priority;
  if (!adapter.empty()) http.request.record->set_model(adapter);
}

std::string Body::cache_salt() const { return cache_salt(api::read_cache_salt(field)); }

std::string Body::cache_salt(std::string_view given) const {
  return http_.access.cache_salt(http_.request).append(given);
}

void Body::read_routing(api::Call& call) const {
  if (const std::string_view rank = http_.request.header("x-data-parallel-rank"); !rank.empty())
    call.request.data_parallel_rank = api::Field(api::json::value(rank), "X-data-parallel-rank").integer(0);
  const KvTransferConfig& config = http_.serving.async_llm().args().kv_transfer;
  const bool has_connector = config.kv_connector == KvTransferConfig::Connector::kNixl;
  if (has_connector || http_.serving.options().takes_prompt_token_ids)
    api::read_prompt_token_ids(field, call.request);
  if (!has_connector) return;
  call.request.kv_transfer_params = api::read_kv_transfer_params(field);
  if (!call.request.kv_transfer_params.do_remote_decode) return;
  if (!config.serves_peers())
    field["kv_transfer_params"]["do_remote_decode"].refuse("false on a server whose kv_role is kv_consumer");
  call.writer->kv_transfer_params = api::kv_transfer_reply(config);
}

api::ResponseCall Body::read_response() const {
  api::ResponseCall read = api::read_response(
      field, context, [&](std::string_view id) { return http_.serving.responses().find(id); });
  read.call.request.adapter = adapter;
  return read;
}

Origin Body::admit() const {
  if (http_.serving.refusing) throw Unavailable("the server is paused");
  api::log_ignored_fields(http_.route.path, value_, reads_);
  constexpr size_t kMaxTracedHeaderBytes = 512;
  const auto header = [&](std::string_view name) {
    return std::string(http_.request.header(name).substr(0, kMaxTracedHeaderBytes));
  };
  return {http_.serving.recorded(http_.route.path, field),
          {header("x-request-id"), header("traceparent"), header("tracestate")},
          {},
          http_.lease,
          http_.request.record};
}

}  // namespace sluice::server
