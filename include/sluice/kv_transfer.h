// Moving KV cache blocks between servers. docs/kv-transfer.md describes both structs.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace sluice {

struct KvTransferConfig {
  // kNixl moves blocks from a prefill server to a decode server over UCX. Either may have a Valkey server.
  enum class Connector { kNone, kNixl, kValkey };
  enum class Role { kProducer, kConsumer, kBoth };

  Connector kv_connector = Connector::kNone;
  Role kv_role = Role::kBoth;
  // Where a producer listens, and what it tells consumers.
  std::string side_channel_host = "localhost";
  int side_channel_port = 5600;
  std::optional<int64_t> kv_buffer_size;  // for blocks that wait to be fetched; unset: 1/8 of free memory
  std::vector<std::string> peers;         // the producers that a request may name
  double timeout_seconds = 5;
  std::string valkey_url;
  std::string valkey_username;
  std::filesystem::path valkey_password_file;
  int valkey_ttl_seconds = 86400;

  bool serves_peers() const { return kv_connector == Connector::kNixl && kv_role != Role::kConsumer; }
};

struct KvTransferParams {
  bool do_remote_decode = false;  // keeps the prompt's blocks for a decode server
  std::string remote_host;        // the prefill server that has the prompt's blocks; empty for none
  int remote_port = 0;
};

}  // namespace sluice
