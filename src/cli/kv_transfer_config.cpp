#include "cli/kv_transfer_config.h"

#include "api/field.h"
#include "base/log.h"
#include "cli/unused_keys.h"

namespace sluice::cli {
namespace {

std::optional<int64_t> read_bytes(const api::Field& field) {
  if (!field) return std::nullopt;
  const json::value number = field.numeric();
  const double bytes = number.is_number() ? number.to_number<double>() : 0;
  if (bytes < 1 || bytes > 1e18) field.refuse("a number of bytes, at least 1");
  return static_cast<int64_t>(bytes);
}

}  // namespace

KvTransferConfig kv_transfer_config(const Settings& settings) {
  using Connector = KvTransferConfig::Connector;
  using Role = KvTransferConfig::Role;
  const json::value value = settings.value("--kv-transfer-config");
  const api::Field given(value, "--kv-transfer-config");
  KvTransferConfig config{.side_channel_host = settings.text("--kv-side-channel-host"),
                          .side_channel_port = settings.integer("--kv-side-channel-port")};
  if (!given || value == json::object()) return config;

  const std::string_view name = given["kv_connector"].required().one_of({"NixlConnector", "ValkeyConnector"});
  config.kv_connector = name == "NixlConnector" ? Connector::kNixl : Connector::kValkey;
  const std::string_view role = given["kv_role"].one_of({"kv_both", "kv_producer", "kv_consumer"});
  if (role == "kv_producer") config.kv_role = Role::kProducer;
  if (role == "kv_consumer") config.kv_role = Role::kConsumer;
  if (given["kv_load_failure_policy"].one_of({"recompute", "fail"}) == "fail")
    log::info("--kv-transfer-config: a block that cannot be loaded is computed again, whatever the policy.");

  const api::Field extra = given["kv_connector_extra_config"];
  config.kv_buffer_size = read_bytes(extra["kv_buffer_size"].or_else(given["kv_buffer_size"]));
  for (const api::Field& peer : extra["peers"].items()) config.peers.emplace_back(peer.text());
  config.timeout_seconds = extra["timeout_seconds"].number(0.01, 3600).value_or(config.timeout_seconds);
  const api::Field url = extra["valkey_url"];
  config.valkey_url = (config.kv_connector == Connector::kValkey ? url.required() : url).text();
  config.valkey_username = extra["valkey_username"].text();
  config.valkey_password_file = extra["valkey_password_file"].text();
  config.valkey_ttl_seconds = extra["valkey_ttl_seconds"].integer(1).value_or(config.valkey_ttl_seconds);

  note_unused_keys(given, {"kv_connector", "kv_role", "kv_load_failure_policy", "kv_buffer_size",
                           "kv_connector_extra_config"});
  note_unused_keys(extra, {"kv_buffer_size", "peers", "timeout_seconds", "valkey_url", "valkey_username",
                           "valkey_password_file", "valkey_ttl_seconds"});
  return config;
}

}  // namespace sluice::cli
