// A prefill server's end: a thread that answers decode servers from the SendBuffer.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "engine/kv_transfer/remote/send_buffer.h"
#include "engine/kv_transfer/remote/ucx.h"

namespace sluice::engine {

// It gives a record only to whoever has its key, and so knows its tokens and its salt.
class PeerServer {
 public:
  // Throws std::runtime_error if it cannot listen there.
  PeerServer(const Address& address, std::shared_ptr<const SendBuffer> buffer);
  ~PeerServer();

 private:
  void serve();
  void answer(const UcxWorker::Message& message);

  const std::shared_ptr<const SendBuffer> buffer_;
  UcxWorker worker_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace sluice::engine
