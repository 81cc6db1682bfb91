#include "engine/kv_transfer/remote/peer_client.h"

#include <stdexcept>

#include "engine/kv_transfer/remote/peer_protocol.h"
#include "engine/kv_transfer/remote/ucx.h"

namespace sluice::engine {
namespace {

constexpr double kPollSeconds = 0.05;

class PeerClient final : public RecordSource {
 public:
  PeerClient(const Address& address, double timeout_seconds)
      : name_(address.text()), timeout_seconds_(timeout_seconds), endpoint_(worker_.connect(address)) {}

  std::vector<bool> match(std::span<const Digest> keys) override {
    exchange(PeerRequest::kMatch, {keys.begin(), keys.end()}, {keys.size()});
    const Slot& slot = slots_.front();
    if (slot.data.size() != keys.size()) throw std::runtime_error("its reply is malformed");
    if (slot.header->status == PeerReply::Status::kOtherModel && !std::exchange(has_warned_, true)) {
      log::warning("the KV blocks of " + name_ +
                   " are of another model, cache type or instruction set, so prompts are computed again");
    }
    std::vector<bool> stored(keys.size());
    for (size_t index = 0; index < keys.size(); ++index) stored[index] = slot.data[index] != std::byte{0};
    return stored;
  }

  void load(std::span<RecordRead> reads) override {
    using Status = KvConnector::Status;
    std::vector<Digest> keys;
    std::vector<size_t> sizes;
    for (const RecordRead& read : reads) {
      keys.push_back(read.key);
      sizes.push_back(read.bytes);
    }
    exchange(PeerRequest::kLoad, std::move(keys), sizes);
    for (size_t index = 0; index < reads.size(); ++index) {
      Slot& slot = slots_[index];
      RecordRead& read = reads[index];
      const bool is_sound =
          slot.data.size() == read.bytes && slot.header->checksum == digest(read.key, slot.data);
      read.status = slot.header->status == PeerReply::Status::kMissing ? Status::kMissing
                    : is_sound                                         ? Status::kLoaded
                                                                       : Status::kDamaged;
      read.payload = std::move(slot.data);
    }
  }

 private:
  struct Slot {
    std::optional<PeerReply> header;
    std::vector<std::byte> data;  // empty if the reply's has another size than was expected
  };

  // Sends a request, and fills a slot for each of the replies, whose data should have these `sizes`.
  void exchange(PeerRequest request, std::vector<Digest> keys, const std::vector<size_t>& sizes) {
    slots_.assign(sizes.size(), {});
    missing_ = sizes.size();
    const auto sent = std::make_shared<std::pair<PeerRequest, std::vector<Digest>>>(request, std::move(keys));
    worker_.send(endpoint_, std::as_bytes(std::span(&sent->first, 1)), std::as_bytes(std::span(sent->second)),
                 sent, true);
    double deadline = steady_seconds() + timeout_seconds_;
    while (missing_ > 0) {
      const size_t missing_before = missing_;
      UcxWorker::Events events = worker_.progress(kPollSeconds);
      if (!events.failures.empty()) status_ = events.failures.front().second;
      for (UcxWorker::Message& message : events.messages) take(message, sizes);
      if (status_ != UCS_OK) throw std::runtime_error(UcxWorker::status_text(status_));
      if (missing_ < missing_before) deadline = steady_seconds() + timeout_seconds_;
      if (steady_seconds() > deadline) throw std::runtime_error("it did not answer in time");
    }
  }

  void take(UcxWorker::Message& message, const std::vector<size_t>& sizes) {
    const std::optional<PeerReply> header = read_header<PeerReply>(message.header);
    if (status_ == UCS_OK && (!header || header->index >= slots_.size() || slots_[header->index].header))
      status_ = UCS_ERR_INVALID_PARAM;
    if (status_ != UCS_OK) return worker_.drop(message);
    Slot& slot = slots_[header->index];
    slot.header = header;
    if (message.size != sizes[header->index]) {
      worker_.drop(message);
      --missing_;
    } else if (message.descriptor == nullptr) {
      slot.data = std::move(message.data);
      --missing_;
    } else {
      slot.data.resize(message.size);
      worker_.receive(message, slot.data, [this](ucs_status_t status) {
        if (status != UCS_OK) status_ = status;
        --missing_;
      });
    }
  }

  const std::string name_;
  const double timeout_seconds_;
  bool has_warned_ = false;
  // The worker writes to these until it is destroyed.
  std::vector<Slot> slots_;
  size_t missing_ = 0;
  ucs_status_t status_ = UCS_OK;
  UcxWorker worker_{SIZE_MAX};
  ucp_ep_h endpoint_;
};

}  // namespace

std::unique_ptr<RecordSource> connect_to_peer(const Address& address, double timeout_seconds) {
  return std::make_unique<PeerClient>(address, timeout_seconds);
}

}  // namespace sluice::engine
