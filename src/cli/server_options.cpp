#include "cli/server_options.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "cli/trace_options.h"
#include "cli/values.h"

namespace sluice::cli {
namespace {

std::filesystem::path store_file(const Settings& settings) {
  if (const std::string file = settings.text("--response-store"); !file.empty())
    return lower_case(file) == "none" ? "" : file;
  const char* state = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  const std::filesystem::path folder =
      state != nullptr && *state != '\0'
          ? std::filesystem::path(state)
          : std::filesystem::path(home != nullptr ? home : ".") / ".local/state";
  return folder / "sluice/responses.db";
}

api::ToolHeaders tool_headers(const Settings& settings, const std::vector<std::string_view>& addresses) {
  const json::value given = settings.value("--tool-server-headers");
  api::ToolHeaders headers;
  for (const auto& [address, names] : given.is_object() ? given.get_object() : json::object()) {
    if (std::ranges::count(addresses, std::string_view(address)) == 0)
      throw UsageError(fmt::format("--tool-server-headers names {}, which is not in --tool-server",
                                   api::excerpt(address)));
    if (!names.is_object())
      throw UsageError("--tool-server-headers must have an object of headers for each address");
    try {
      headers[address] = api::read_headers(api::Field(names, "--tool-server-headers"));
    } catch (const RequestError& error) {
      throw UsageError(error.what());
    }
  }
  return headers;
}

server::ToolOptions tool_options(const Settings& settings) {
  const std::string list = settings.text("--tool-server");
  if (list == "demo") return {};
  const std::vector<std::string_view> addresses = words(list, ',');
  return {{addresses.begin(), addresses.end()},
          settings.integer("--max-tool-calls"),
          settings.integer("--tool-timeout"),
          tool_headers(settings, addresses)};
}

}  // namespace

std::vector<std::string> model_names(const Settings& settings) {
  std::vector<std::string> names = settings.list("--served-model-name");
  return names.empty() ? std::vector{settings.text("--model")} : names;
}

server::HttpOptions http_options(const Settings& settings) {
  const double keep_alive = settings.number("--sse-keep-alive-interval");
  return {.host = settings.text("--host"),
          .port = settings.integer("--port"),
          .unix_socket = settings.text("--uds"),
          .tls = {settings.text("--ssl-certfile"), settings.text("--ssl-keyfile"),
                  settings.text("--ssl-ca-certs"), settings.text("--ssl-ciphers"),
                  settings.integer("--ssl-cert-reqs")},
          .max_body_bytes = static_cast<size_t>(settings.size("--max-body-bytes")),
          .max_connections = static_cast<size_t>(settings.size("--max-connections")),
          .client_timeout_seconds = settings.number("--client-timeout"),
          .keep_alive_seconds = keep_alive > 0 ? keep_alive : INFINITY};
}

server::Options app_options(const Settings& settings) {
  std::string root;
  const std::string root_path = settings.text("--root-path");
  for (const std::string_view part : words(root_path, '/')) root += fmt::format("/{}", part);
  const std::string unlogged = settings.text("--disable-access-log-for-endpoints");
  const std::vector<std::string_view> unlogged_paths = words(unlogged, ',');
  const std::string level = settings.text("--uvicorn-log-level");
  const bool cache_per_key = settings.on("--prefix-cache-per-api-key");
  if (cache_per_key && settings.list("--api-key").empty())
    throw UsageError("--prefix-cache-per-api-key needs --api-key");
  return {.model_names = model_names(settings),

          .any_model_name = settings.on("--any-model-name"),
          .access = {settings.list("--api-key"), settings.list("--allowed-origins"),
                     settings.list("--allowed-methods"), settings.list("--allowed-headers"),
                     settings.on("--allow-credentials"), cache_per_key},
          .metrics_need_key = settings.on("--metrics-need-api-key"),
          .control_routes = settings.on("--enable-control-routes"),
          .adapter_routes = settings.on("--enable-lora-routes"),
          .docs = !settings.on("--disable-fastapi-docs"),
          .root_path = root,
          .request_id_headers = settings.on("--enable-request-id-headers"),
          .force_usage = settings.on("--enable-force-include-usage"),
          .tokens_as_ids = settings.on("--return-tokens-as-token-ids"),
          .sampling_masks = settings.on("--return-sampling-mask"),
          .per_request_metrics = settings.on("--enable-per-request-metrics"),
          .prompt_tokens_details = settings.on("--enable-prompt-tokens-details"),
          .takes_prompt_token_ids = settings.on("--enable-prompt-token-ids"),
          .access_log = !settings.on("--disable-uvicorn-access-log") &&
                        (level == "info" || level == "debug" || level == "trace"),
          .unlogged_paths = {unlogged_paths.begin(), unlogged_paths.end()},
          .cache_dtype = settings.text("--kv-cache-dtype"),
          .store = {store_file(settings), settings.size("--response-store-max-age"),
                    settings.size("--response-store-max-bytes")},
          .tools = tool_options(settings),
          .traces = trace_options(settings),
          .max_body_bytes = static_cast<size_t>(settings.size("--max-body-bytes"))};
}

}  // namespace sluice::cli
