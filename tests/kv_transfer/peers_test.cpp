// Blocks between two processes' ends over UCX on loopback, and the addresses that a request may name.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <future>
#include <random>
#include <thread>

#include "engine/kv_transfer/make_connector.h"
#include "engine/kv_transfer/remote/peer_protocol.h"
#include "engine/kv_transfer/remote/ucx.h"

namespace sluice::engine {
namespace {

using Status = KvConnector::Status;
using Bytes = std::vector<std::byte>;

constexpr const char* kHost = "127.0.0.1";

int free_port() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  EXPECT_EQ(bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size);
  close(probe);
  return ntohs(address.sin_port);
}

Bytes random_bytes(size_t count) {
  std::mt19937 generator(count);
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(generator());
  return bytes;
}

Digest key_of(size_t number) { return extend(Digest{}, std::array{number}); }

std::pair<Status, Bytes> load(KvConnector& connector, const Digest& key, size_t bytes) {
  const auto loaded = std::make_shared<std::promise<std::pair<Status, Bytes>>>();
  auto result = loaded->get_future();
  connector.load(key, bytes,
                 [loaded](Status status, Bytes payload) { loaded->set_value({status, std::move(payload)}); });
  return result.get();
}

std::vector<bool> match(KvConnector& connector, std::vector<Digest> keys) {
  const auto matched = std::make_shared<std::promise<std::vector<bool>>>();
  auto result = matched->get_future();
  connector.match(std::move(keys),
                  [matched](std::vector<bool> stored) { matched->set_value(std::move(stored)); });
  return result.get();
}

class Peers : public testing::Test {
 protected:
  // UCX would otherwise listen on every network card.
  static void SetUpTestSuite() { setenv("UCX_NET_DEVICES", "lo", 1); }

  std::shared_ptr<KvConnector> start(KvTransferConfig::Role role, int64_t buffer_bytes = 1 << 30) const {
    return make_kv_connector({.kv_connector = KvTransferConfig::Connector::kNixl,
                              .kv_role = role,
                              .side_channel_host = kHost,
                              .side_channel_port = address.port,
                              .kv_buffer_size = buffer_bytes,
                              .peers = {address.text()},
                              .timeout_seconds = 60},
                             {});
  }

  const Address address{kHost, free_port()};
  const std::shared_ptr<KvConnector> decode = start(KvTransferConfig::Role::kConsumer);
  const std::shared_ptr<KvConnector> source =
      decode->for_request({.remote_host = kHost, .remote_port = address.port});
};

// The small ones travel with their header, and the large ones are fetched.
TEST_F(Peers, RecordsOfAnySizeArriveWhole) {
  const auto prefill = start(KvTransferConfig::Role::kProducer);
  for (const size_t size : {1, 5'000, 300'000, 5'000'000}) {
    const Bytes payload = random_bytes(size);
    prefill->for_request({.do_remote_decode = true})->save(key_of(size), payload);
    EXPECT_TRUE(load(*source, key_of(size), size) == std::pair(Status::kLoaded, payload)) << size;
    EXPECT_EQ(load(*source, key_of(size), size + 1).first, Status::kDamaged);
    EXPECT_EQ(load(*source, key_of(size + 1), size).first, Status::kMissing);
  }
  std::vector<Digest> keys(10'000);
  std::vector<bool> stored(keys.size());
  for (size_t index = 0; index < keys.size(); ++index) keys[index] = key_of(index);
  stored[1] = stored[5'000] = true;
  EXPECT_EQ(match(*source, keys), stored);
}

TEST_F(Peers, OnlyWhatWasComputedForADecodeServerIsKeptAndOnlyTheLatest) {
  const auto prefill = start(KvTransferConfig::Role::kProducer, 250);
  EXPECT_EQ(prefill->for_request({}), nullptr);
  prefill->save(key_of(0), random_bytes(10));
  const auto buffer = prefill->for_request({.do_remote_decode = true});
  buffer->save(key_of(1), random_bytes(100));
  buffer->save(key_of(2), random_bytes(100));
  EXPECT_TRUE(buffer->renew(key_of(1)));
  buffer->save(key_of(3), random_bytes(100));
  EXPECT_EQ(match(*source, {key_of(0), key_of(1), key_of(2), key_of(3)}),
            std::vector({false, true, false, true}));
  prefill->clear(key_of(1));
  EXPECT_EQ(match(*source, {key_of(1), key_of(3)}), std::vector({false, true}));
}

TEST_F(Peers, ARecordThatFailsItsChecksumIsDamaged) {
  const Bytes sound = random_bytes(300'000);
  const PeerReply header{.checksum = digest(key_of(1), sound)};
  Bytes damaged = sound;
  damaged.back() ^= std::byte{1};
  UcxWorker worker(sizeof(Digest));
  worker.listen(address);
  const std::jthread peer([&](const std::stop_token& stop) {
    for (int answered = 0; !stop.stop_requested();) {
      for (const UcxWorker::Message& request : worker.progress(0.01).messages)
        worker.send(request.sender, std::as_bytes(std::span(&header, 1)), answered++ == 0 ? damaged : sound,
                    {}, false);
    }
  });
  EXPECT_EQ(load(*source, key_of(1), sound.size()).first, Status::kDamaged);
  EXPECT_EQ(load(*source, key_of(1), sound.size()).first, Status::kLoaded);
  EXPECT_EQ(load(*source, key_of(2), sound.size()).first, Status::kDamaged);
}

TEST(Addresses, ARequestMayNameOnlyWhatIsListed) {
  const auto allows = [](std::string_view listed, const std::string& host, int port = 5600) {
    return covers(parse_address(listed, 5600).value(), {host, port});
  };
  EXPECT_TRUE(allows("Prefill-1.example", "prefill-1.example"));
  EXPECT_TRUE(allows("192.0.2.7:7", "192.0.2.7", 7));
  EXPECT_TRUE(allows("192.0.2.128/25", "192.0.2.200"));
  EXPECT_TRUE(allows("[2001:db8::/32]:7", "2001:DB8::1", 7));
  EXPECT_FALSE(allows("192.0.2.7", "192.0.2.7", 22));
  EXPECT_FALSE(allows("192.0.2.7", "192.0.2.70"));
  EXPECT_FALSE(allows("192.0.2.128/25", "192.0.2.127"));
  EXPECT_FALSE(allows("192.0.2.0/24", "192.0.2.0/8"));
  EXPECT_FALSE(allows("192.0.2.0/24", "192.0.2.1.example"));
  EXPECT_FALSE(allows("0.0.0.0/0", "::1"));
  EXPECT_FALSE(allows("prefill", std::string("prefill\0.example", 16)));
  for (const char* bad : {"", ":7", "a:", "a:0", "a:65536", "a b", "http://a", "192.0.2.0/33", "[::1", "::1"})
    EXPECT_FALSE(parse_address(bad, 5600)) << bad;
}

}  // namespace
}  // namespace sluice::engine
