#include "engine/kv_transfer/remote/peer_server.h"

#include "engine/kv_transfer/remote/peer_protocol.h"
#include "engine/kv_transfer/remote/remote_connector.h"

namespace sluice::engine {
namespace {

// UCX notices a lost peer only while the worker runs.
constexpr double kIdleSeconds = 1;

void reply(UcxWorker& worker, ucp_ep_h to, const PeerReply& header, SendBuffer::Payload data) {
  const auto owner = std::make_shared<std::pair<PeerReply, SendBuffer::Payload>>(header, std::move(data));
  worker.send(to, std::as_bytes(std::span(&owner->first, 1)),
              owner->second ? std::span(*owner->second) : std::span<const std::byte>(), owner, false);
}

}  // namespace

PeerServer::PeerServer(const Address& address, std::shared_ptr<const SendBuffer> buffer)
    : buffer_(std::move(buffer)), worker_(kMaxBatchRecords * sizeof(Digest)) {
  worker_.listen(address);
  thread_ = std::thread([this] { serve(); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has opened UCX
PeerServer::~PeerServer() {
  stopping_ = true;
  worker_.interrupt();
  thread_.join();
}

void PeerServer::serve() {
  block_sigpipe();
  while (!stopping_) {
    try {
      const UcxWorker::Events events = worker_.progress(kIdleSeconds);
      for (const UcxWorker::Message& message : events.messages) answer(message);
      for (const auto& [endpoint, status] : events.failures) worker_.close(endpoint);
    } catch (...) {
      log::warning("a decode server could not be answered: " + current_error());
    }
  }
}

// A message that is no request gets no answer.
void PeerServer::answer(const UcxWorker::Message& message) {
  worker_.drop(message);
  const std::optional<PeerRequest> request = read_header<PeerRequest>(message.header);
  if (message.sender == nullptr || message.data.empty() || message.data.size() % sizeof(Digest) != 0) return;
  std::vector<Digest> keys(message.data.size() / sizeof(Digest));
  std::memcpy(keys.data(), message.data.data(), message.data.size());

  if (request == PeerRequest::kMatch) {
    const auto stored = std::make_shared<std::vector<std::byte>>(keys.size());
    for (size_t index = 0; index < keys.size(); ++index)
      (*stored)[index] = buffer_->find(keys[index]) ? std::byte{1} : std::byte{0};
    const bool is_foreign = keys.front() != Digest{} && buffer_->has_only_other_models(keys.front());
    reply(worker_, message.sender,
          {.status = is_foreign ? PeerReply::Status::kOtherModel : PeerReply::Status::kOk}, stored);
  } else if (request == PeerRequest::kLoad) {
    for (uint32_t index = 0; index < keys.size(); ++index) {
      SendBuffer::Payload payload = buffer_->find(keys[index]);
      PeerReply header{index, payload ? PeerReply::Status::kOk : PeerReply::Status::kMissing};
      if (payload) header.checksum = digest(keys[index], *payload);
      reply(worker_, message.sender, header, std::move(payload));
    }
  }
}

}  // namespace sluice::engine
