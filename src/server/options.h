// The server's settings, other than those of its sockets and its model.
#pragma once

#include <string>
#include <vector>

#include "server/access.h"
#include "server/response_store.h"
#include "server/tools/servers.h"
#include "server/tracing/tracer.h"

namespace sluice::server {

struct Options {
  std::vector<std::string> model_names;
  bool any_model_name = false;
  AccessOptions access;
  bool metrics_need_key = false;
  bool control_routes = false;
  bool adapter_routes = false;
  bool docs = true;
  std::string root_path;
  bool request_id_headers = false;
  bool force_usage = false;
  bool tokens_as_ids = false;
  bool sampling_masks = false;
  bool per_request_metrics = false;
  bool prompt_tokens_details = false;
  bool takes_prompt_token_ids = false;  // in `kv_transfer_params`, even with no connector
  bool access_log = true;
  std::vector<std::string> unlogged_paths;
  std::string cache_dtype;  // as the operator spelled it, for a label of /metrics
  StoreOptions store;
  ToolOptions tools;
  TraceOptions traces;
  size_t max_body_bytes = size_t{64} << 20;  // once decompressed
};

}  // namespace sluice::server
