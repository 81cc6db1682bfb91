#include "engine/kv_transfer/remote/valkey_client.h"

#include <fcntl.h>
#include <hiredis/hiredis.h>

#include <cmath>
#include <new>
#include <stdexcept>

#include "engine/kv_transfer/record_file.h"

namespace sluice::engine {
namespace {

constexpr std::string_view kPrefix = "sluice:";

std::string name_of(const Digest& key) { return std::string(kPrefix) + record_name(key); }

timeval to_timeval(double seconds) {
  return {static_cast<time_t>(seconds), static_cast<suseconds_t>(std::fmod(seconds, 1) * 1e6)};
}

}  // namespace

ValkeyClient::ValkeyClient(const ValkeyOptions& options)
    : ttl_(std::to_string(options.ttl_seconds)),
      context_(redisConnectWithTimeout(options.address.host.c_str(), options.address.port,
                                       to_timeval(options.timeout_seconds)),
               redisFree) {
  if (!context_) throw std::bad_alloc();
  if (context_->err != 0 || redisSetTimeout(context_.get(), to_timeval(options.timeout_seconds)) != REDIS_OK)
    throw std::runtime_error(context_->errstr);
  fcntl(context_->fd, F_SETFD, FD_CLOEXEC);
  if (!options.password.empty()) {
    send({"AUTH", options.username.empty() ? std::string_view("default") : options.username,
          options.password});
    receive();
  }
  if (!options.database.empty()) {
    send({"SELECT", options.database});
    receive();
  }
}

std::vector<bool> ValkeyClient::match(std::span<const Digest> keys) {
  for (const Digest& key : keys) send({"EXISTS", name_of(key)});
  std::vector<bool> stored(keys.size());
  for (size_t index = 0; index < keys.size(); ++index) stored[index] = receive()->integer > 0;
  return stored;
}

void ValkeyClient::load(std::span<RecordRead> reads) {
  using Status = KvConnector::Status;
  for (const RecordRead& read : reads) send({"GET", name_of(read.key)});
  for (RecordRead& read : reads) {
    const Reply reply = receive();
    read.status = reply->type == REDIS_REPLY_NIL ? Status::kMissing : Status::kDamaged;
    if (reply->type != REDIS_REPLY_STRING || reply->len != kRecordHeaderBytes + read.bytes) continue;
    const std::span payload = std::as_bytes(std::span(reply->str + kRecordHeaderBytes, read.bytes));
    if (std::string_view(reply->str, kRecordHeaderBytes) != record_header(read.key, payload)) continue;
    read.payload.assign(payload.begin(), payload.end());
    read.status = Status::kLoaded;
  }
}

std::vector<Digest> ValkeyClient::write(std::span<const RecordWrite> writes) {
  using Action = RecordWrite::Action;
  for (const auto& [action, key, payload] : writes) {
    if (action == Action::kRenew) send({"EXPIRE", name_of(key), ttl_});
    if (action == Action::kDiscard) send({"UNLINK", name_of(key)});
    if (action != Action::kSave) continue;
    std::string value = record_header(key, payload);
    value.append(reinterpret_cast<const char*>(payload.data()), payload.size());
    send({"SET", name_of(key), value, "EX", ttl_});
  }
  std::vector<Digest> gone;
  for (const RecordWrite& one : writes) {
    if (receive()->integer == 0 && one.action == Action::kRenew) gone.push_back(one.key);
  }
  return gone;
}

void ValkeyClient::clear(const Digest& model) {
  const std::string pattern = name_of(model).substr(0, kPrefix.size() + 2 * kModelIdBytes) + "*";
  std::string cursor = "0";
  do {
    send({"SCAN", cursor, "MATCH", pattern, "COUNT", "1000"});
    const Reply reply = receive();
    if (reply->elements != 2 || reply->element[0]->type != REDIS_REPLY_STRING)
      throw std::runtime_error("its reply to SCAN is malformed");
    cursor = reply->element[0]->str;
    std::vector<std::string_view> command = {"UNLINK"};
    for (const redisReply* name : std::span(reply->element[1]->element, reply->element[1]->elements))
      command.emplace_back(name->str, name->len);
    if (command.size() == 1) continue;
    send(command);
    receive();
  } while (cursor != "0");
}

void ValkeyClient::send(const std::vector<std::string_view>& arguments) {
  std::vector<const char*> starts;
  std::vector<size_t> sizes;
  for (const std::string_view argument : arguments) {
    starts.push_back(argument.data());  // NOLINT(bugprone-suspicious-stringview-data-usage): the size follows
    sizes.push_back(argument.size());
  }
  if (redisAppendCommandArgv(context_.get(), static_cast<int>(starts.size()), starts.data(), sizes.data()) !=
      REDIS_OK)
    throw std::runtime_error(context_->errstr);
}

ValkeyClient::Reply ValkeyClient::receive() {
  void* received = nullptr;
  if (redisGetReply(context_.get(), &received) != REDIS_OK) {
    const bool timed_out = context_->err == REDIS_ERR_IO && errno == EAGAIN;
    throw std::runtime_error(timed_out ? "it did not answer in time" : context_->errstr);
  }
  Reply reply(static_cast<redisReply*>(received), freeReplyObject);
  if (reply->type == REDIS_REPLY_ERROR) throw std::runtime_error(std::string(reply->str, reply->len));
  return reply;
}

}  // namespace sluice::engine
