// What a decode server asks of a prefill server. Both are active messages, in the hosts' byte order.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include "engine/kv_cache/digest.h"

namespace sluice::engine {

// A request is this header, and up to kMaxBatchRecords keys as its data. Another version takes other numbers.
enum class PeerRequest : uint32_t {
  kMatch = 0x736b7601,  // one reply, with a byte for each key
  kLoad = 0x736b7602,   // a reply for each key, with its record
};

struct PeerReply {
  enum class Status : uint32_t { kOk, kMissing, kOtherModel };

  uint32_t index = 0;  // of the key
  Status status = Status::kOk;
  Digest checksum{};  // of a record's key and payload
};

template <typename Header>
std::optional<Header> read_header(std::span<const std::byte> bytes) {
  if (bytes.size() != sizeof(Header)) return std::nullopt;
  Header header;
  std::memcpy(&header, bytes.data(), sizeof header);
  return header;
}

}  // namespace sluice::engine
