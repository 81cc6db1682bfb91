// UCX, which is opened at run time. It picks the transport, such as RDMA or TCP, from what both hosts have.
#pragma once

#include <ucp/api/ucp.h>

#include <functional>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "engine/kv_transfer/remote/address.h"

namespace sluice::engine {

// A context and its worker, which send and receive active messages. One thread at a time may use it, and its
// callbacks run inside `progress`. Methods throw std::runtime_error.
class UcxWorker {
 public:
  struct Message {
    ucp_ep_h sender = nullptr;
    std::vector<std::byte> header;
    size_t size = 0;
    std::vector<std::byte> data;  // empty if it is large, and must be fetched with `receive`
    void* descriptor = nullptr;   // set in that case
  };

  struct Events {
    std::vector<Message> messages;
    std::vector<std::pair<ucp_ep_h, ucs_status_t>> failures;  // each endpoint is then to be closed
  };

  // Larger messages are dropped, unless they wait to be fetched.
  explicit UcxWorker(size_t max_message_bytes);
  ~UcxWorker();
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;

  // Throws if UCX is not installed.
  static void open_library();
  static const char* status_text(ucs_status_t status);

  // Accepts every connection.
  void listen(const Address& address);
  // Returns at once. If it fails, that comes as an event.
  ucp_ep_h connect(const Address& address);
  // Cancels whatever is being sent to it.
  void close(ucp_ep_h endpoint);

  // `owner` keeps both spans valid, and is released when they have been sent. With `is_eager`, the data
  // travels with the header. Otherwise UCX decides, and large data moves only when the receiver asks.
  void send(ucp_ep_h endpoint, std::span<const std::byte> header, std::span<const std::byte> data,
            std::shared_ptr<const void> owner, bool is_eager);
  // Fetches a message's data. `buffer` must last until `done`, or else outlive the worker.
  void receive(const Message& message, std::span<std::byte> buffer, std::function<void(ucs_status_t)> done);
  void drop(const Message& message);

  // Does what there is to do. If that is nothing, it first waits for up to `seconds`, or for `interrupt`.
  Events progress(double seconds);
  // Any thread may call it.
  void interrupt();

 private:
  // A send or a receive that UCX has yet to finish.
  struct Operation {
    UcxWorker* worker = nullptr;
    std::function<void(ucs_status_t)> done;
    std::list<Operation>::iterator place;
  };

  ucp_ep_h create_endpoint(ucp_ep_params_t params);
  ucp_request_param_t new_operation(std::function<void(ucs_status_t)> done);
  static void finish(void* operation, void* request, ucs_status_t status);
  static ucs_status_t on_message(void* self, const void* header, size_t header_size, void* data, size_t size,
                                 const ucp_am_recv_param_t* param);

  const size_t max_message_bytes_;
  Events events_;
  std::vector<ucp_ep_h> endpoints_;
  std::list<Operation> operations_;  // it outlives the worker, which may still read what they own
  std::shared_ptr<ucp_context> context_;
  std::shared_ptr<ucp_worker> worker_;
  std::shared_ptr<ucp_listener> listener_;
};

}  // namespace sluice::engine
