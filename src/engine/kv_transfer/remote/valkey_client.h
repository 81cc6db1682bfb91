// One blocking connection to a Valkey or Redis server, through hiredis. A value is what a file of the disk
// cache holds.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/kv_transfer/remote/address.h"
#include "engine/kv_transfer/remote/remote_connector.h"

struct redisContext;
struct redisReply;

namespace sluice::engine {

struct ValkeyOptions {
  Address address;
  std::string database;  // empty for the default, as the next two may be
  std::string username;
  std::string password;
  double timeout_seconds = 0;
  int ttl_seconds = 0;
};

struct RecordWrite {
  enum class Action { kSave, kRenew, kDiscard };

  Action action = Action::kSave;
  Digest key{};
  std::vector<std::byte> payload;
};

// Every method throws std::runtime_error if the server fails, refuses or is silent for the timeout.
class ValkeyClient final : public RecordSource {
 public:
  explicit ValkeyClient(const ValkeyOptions& options);

  std::vector<bool> match(std::span<const Digest> keys) override;
  void load(std::span<RecordRead> reads) override;
  // In order. Returns the keys that were to be renewed, and that the server does not have.
  std::vector<Digest> write(std::span<const RecordWrite> writes);
  // As KvConnector::clear.
  void clear(const Digest& model);

 private:
  using Reply = std::unique_ptr<redisReply, void (*)(void*)>;

  // Commands are pipelined: any number of `send`, and then as many of `receive`.
  void send(const std::vector<std::string_view>& arguments);
  Reply receive();

  const std::string ttl_;
  const std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
};

}  // namespace sluice::engine
