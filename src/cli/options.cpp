#include "cli/options.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdlib>

#include "api/field.h"
#include "base/cpu_count.h"
#include "checkpoint/checkpoint.h"

namespace sluice::cli {
namespace {

std::filesystem::path default_store() {
  const char* state = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  const std::filesystem::path folder =
      state != nullptr && *state != '\0'
          ? std::filesystem::path(state)
          : std::filesystem::path(home != nullptr ? home : ".") / ".local/state";
  return folder / "sluice/responses.db";
}

void read_defaults(const api::Field& config, SamplingParams& defaults) {
  const auto take = [](auto& setting, const auto& given) {
    if (given) setting = given;
  };
  take(defaults.temperature, config["temperature"].number(0, 1000));
  take(defaults.top_p, config["top_p"].number(1e-9, 1));
  take(defaults.min_p, config["min_p"].number(0, 1));
  take(defaults.repetition_penalty, config["repetition_penalty"].number(0.001, 1000));
  take(defaults.presence_penalty, config["presence_penalty"].number(-2, 2));
  take(defaults.frequency_penalty, config["frequency_penalty"].number(-2, 2));
  take(defaults.max_tokens, config["max_new_tokens"].integer(1));
  if (const auto top_k = config["top_k"].integer(-1)) defaults.top_k = std::max(*top_k, 0);
}

json::value generation_config(const Settings& settings, const std::string& checkpoint_config) {
  const std::string source = settings.text("--generation-config");
  if (source == "vllm" || (source == "auto" && checkpoint_config.empty())) return nullptr;
  if (source == "auto") return api::parse_json(checkpoint_config, "the model's generation_config.json");
  const std::filesystem::path file = std::filesystem::path(source) / "generation_config.json";
  const std::optional<std::string> text = checkpoint::read_text(file);
  if (!text) throw UsageError(fmt::format("--generation-config: {} does not exist", file.string()));
  return api::parse_json(*text, file.string());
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
  return {
      .model_names = model_names(settings),
      .model_root = settings.text("--model"),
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
      .access_log = !settings.on("--disable-uvicorn-access-log") &&
                    (level == "info" || level == "debug" || level == "trace"),
      .unlogged_paths = {unlogged_paths.begin(), unlogged_paths.end()},
      .store = {settings.given("--response-store") ? std::filesystem::path(settings.text("--response-store"))
                                                   : default_store(),
                settings.size("--response-store-max-age"), settings.size("--response-store-max-bytes")}};
}

chat::Options chat_options(const Settings& settings) {
  const json::value reasoning = settings.value("--reasoning-config");
  const api::Field markers(reasoning, "--reasoning-config");
  const std::string chat_template = settings.text("--chat-template");
  return {.chat_template = chat_template.empty() ? "" : chat::read_template_argument(chat_template),
          .tool_call_parser = settings.text("--tool-call-parser"),
          .reasoning_parser = settings.text("--reasoning-parser"),
          .default_template_kwargs = settings.text("--default-chat-template-kwargs"),
          .reasoning_start = std::string(markers["reasoning_start_str"].text()),
          .reasoning_end = std::string(markers["reasoning_end_str"].text()),
          .content_format = settings.text("--chat-template-content-format"),
          .escape_control_tokens = settings.on("--escape-control-tokens"),
          .close_runaway_reasoning = settings.on("--close-runaway-reasoning"),
          .constrain_tool_calls = settings.on("--constrain-tool-calls")};
}

std::shared_ptr<ThreadPool> compute_threads(const Settings& settings) {
  const int asked = settings.integer("--threads");
  static const auto pool = std::make_shared<ThreadPool>(asked > 0 ? asked : usable_cores());
  return pool;
}

Precision backend_options(const Settings& settings) {
  const std::string dtype = settings.text("--dtype");
  const std::string quantization = settings.text("--quantization");
  return {.float32 = dtype == "float32" || dtype == "float",
          .quantization_bits = quantization == "int8"   ? 8
                               : quantization == "int4" ? 4
                                                        : 0,
          .fp8_cache = settings.text("--kv-cache-dtype").starts_with("fp8")};
}

service::Options service_options(const Settings& settings, const std::string& checkpoint_config) {
  service::Options options;
  read_defaults(api::Field(generation_config(settings, checkpoint_config), "generation_config"),
                options.defaults);
  const json::value overrides = settings.value("--override-generation-config");
  const api::Field overridden(overrides, "--override-generation-config");
  read_defaults(overridden, options.defaults);
  options.max_output_tokens = overridden["max_new_tokens"].integer(1);
  if (settings.given("--seed")) options.seed = settings.size("--seed");
  options.max_logprobs =
      settings.integer("--max-logprobs") < 0 ? INT_MAX : settings.integer("--max-logprobs");
  options.max_open_sequences = settings.integer("--max-num-queued-reqs");
  options.stream_interval = settings.integer("--stream-interval");
  options.priority_scheduling = settings.text("--scheduling-policy") == "priority";
  options.exclude_tools_when_tool_choice_none = settings.on("--exclude-tools-when-tool-choice-none");
  options.record = settings.text("--record");
  options.log_requests = settings.on("--enable-log-requests");
  options.log_outputs = settings.on("--enable-log-outputs");
  if (settings.given("--max-log-len")) options.max_log_bytes = settings.size("--max-log-len");
  return options;
}

}  // namespace sluice::cli
