#include "engine/kv_transfer/remote/ucx.h"

#include <dlfcn.h>
#include <netdb.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <stdexcept>
#include <utility>

#include "engine/clock.h"

namespace sluice::engine {
namespace {

constexpr unsigned kMessageId = 0;
constexpr double kCloseSeconds = 1;
// Not every transport wakes the worker when it can send again.
constexpr double kBusyPollSeconds = 0.001;

// As it is loaded, UCX takes these signals for its own debugging, and they are the program's.
void* load_library() {
  constexpr std::array kSignals = {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
  std::array<struct sigaction, kSignals.size()> saved{};
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &saved[i]);
  void* const library = dlopen("libucp.so.0", RTLD_NOW);
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &saved[i], nullptr);
  return library;
}

void* find(const char* name) {
  static void* const library = load_library();
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr)
    throw std::runtime_error("NixlConnector needs UCX 1.13 or later; Debian's package is libucx0");
  return function;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SLUICE_UCX(name)                                                        \
  [] {                                                                          \
    static const auto found = reinterpret_cast<decltype(&::name)>(find(#name)); \
    return found;                                                               \
  }()
// NOLINTEND(bugprone-macro-parentheses)

void check(ucs_status_t status, const std::string& action) {
  if (status != UCS_OK)
    throw std::runtime_error("UCX cannot " + action + ": " + UcxWorker::status_text(status));
}

// IPv4 is preferred, so that a server and its clients agree on a name that has both kinds of address.
std::shared_ptr<addrinfo> resolve(const Address& address) {
  int error = 0;
  for (const int family : {AF_INET, AF_INET6}) {
    const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    error = getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
    if (error == 0) return {found, freeaddrinfo};
  }
  throw std::runtime_error("cannot resolve " + address.host + ": " + gai_strerror(error));
}

std::shared_ptr<ucp_context> make_context() {
  ucp_config_t* read = nullptr;
  check(SLUICE_UCX(ucp_config_read)(nullptr, nullptr, &read), "read its settings");
  const std::shared_ptr<ucp_config_t> config(read, SLUICE_UCX(ucp_config_release));
  // Or a server could not restart until its old connections have timed out.
  check(SLUICE_UCX(ucp_config_modify)(read, "CM_REUSEADDR", "y"), "change its settings");
  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                            .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  check(SLUICE_UCX(ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &params, read, &context), "start");
  return {context, SLUICE_UCX(ucp_cleanup)};
}

}  // namespace

UcxWorker::UcxWorker(size_t max_message_bytes)
    : max_message_bytes_(max_message_bytes), context_(make_context()) {
  const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  check(SLUICE_UCX(ucp_worker_create)(context_.get(), &params, &worker), "make a worker");
  worker_.reset(worker, SLUICE_UCX(ucp_worker_destroy));
  const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                     UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                     UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                       .id = kMessageId,
                                       .cb = on_message,
                                       .arg = this};
  check(SLUICE_UCX(ucp_worker_set_am_recv_handler)(worker, &handler), "receive messages");
}

// NOLINTNEXTLINE(bugprone-exception-escape): a UCX that has made a worker has these functions too
UcxWorker::~UcxWorker() {
  listener_.reset();
  while (!endpoints_.empty()) close(endpoints_.back());
  for (const Message& message : events_.messages) drop(message);
}

void UcxWorker::open_library() { find("ucp_am_recv_data_nbx"); }

const char* UcxWorker::status_text(ucs_status_t status) { return SLUICE_UCX(ucs_status_string)(status); }

void UcxWorker::listen(const Address& address) {
  const auto accept = [](ucp_conn_request_h request, void* self) {
    // If it fails, UCX rejects the request.
    static_cast<UcxWorker*>(self)->create_endpoint(
        {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
  };
  const std::shared_ptr<addrinfo> resolved = resolve(address);
  const ucp_listener_params_t params{
      .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
      .sockaddr = {resolved->ai_addr, resolved->ai_addrlen},
      .conn_handler = {accept, this}};
  ucp_listener_h listener = nullptr;
  const ucs_status_t status = SLUICE_UCX(ucp_listener_create)(worker_.get(), &params, &listener);
  if (status != UCS_OK) {
    throw std::runtime_error("cannot listen for decode servers on " + address.text() + ": " +
                             (status == UCS_ERR_BUSY ? "the port is in use" : status_text(status)) +
                             "; see --kv-side-channel-host and --kv-side-channel-port");
  }
  listener_.reset(listener, SLUICE_UCX(ucp_listener_destroy));
}

ucp_ep_h UcxWorker::connect(const Address& address) {
  const std::shared_ptr<addrinfo> resolved = resolve(address);
  ucp_ep_h endpoint = create_endpoint({.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                                       .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                       .sockaddr = {resolved->ai_addr, resolved->ai_addrlen}});
  if (endpoint == nullptr) throw std::runtime_error("UCX cannot reach it");
  return endpoint;
}

// Null if it fails.
ucp_ep_h UcxWorker::create_endpoint(ucp_ep_params_t params) {
  params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* self, ucp_ep_h failed, ucs_status_t status) {
                          static_cast<UcxWorker*>(self)->events_.failures.emplace_back(failed, status);
                        },
                        this};
  ucp_ep_h endpoint = nullptr;
  if (SLUICE_UCX(ucp_ep_create)(worker_.get(), &params, &endpoint) != UCS_OK) return nullptr;
  return endpoints_.emplace_back(endpoint);
}

void UcxWorker::close(ucp_ep_h endpoint) {
  if (std::erase(endpoints_, endpoint) == 0) return;
  const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  ucs_status_ptr_t request = SLUICE_UCX(ucp_ep_close_nbx)(endpoint, &params);
  const auto forget = [&] {
    std::erase_if(events_.failures, [&](const auto& failure) { return failure.first == endpoint; });
    for (Message& message : events_.messages) {
      if (message.sender == endpoint) message.sender = nullptr;
    }
  };
  forget();
  if (!UCS_PTR_IS_PTR(request)) return;
  const double deadline = steady_seconds() + kCloseSeconds;
  while (SLUICE_UCX(ucp_request_check_status)(request) == UCS_INPROGRESS && steady_seconds() < deadline)
    SLUICE_UCX(ucp_worker_progress)(worker_.get());
  SLUICE_UCX(ucp_request_free)(request);
}

void UcxWorker::send(ucp_ep_h endpoint, std::span<const std::byte> header, std::span<const std::byte> data,
                     std::shared_ptr<const void> owner, bool is_eager) {
  // A failure reaches the endpoint's handler too.
  ucp_request_param_t params = new_operation([owner = std::move(owner)](ucs_status_t /*status*/) {});
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_AM_SEND_FLAG_REPLY | (is_eager ? UCP_AM_SEND_FLAG_EAGER : 0);
  params.cb.send = [](void* request, ucs_status_t status, void* operation) {
    finish(operation, request, status);
  };
  ucs_status_ptr_t request = SLUICE_UCX(ucp_am_send_nbx)(endpoint, kMessageId, header.data(), header.size(),
                                                         data.data(), data.size(), &params);
  if (!UCS_PTR_IS_PTR(request)) finish(params.user_data, nullptr, UCS_PTR_STATUS(request));
}

void UcxWorker::receive(const Message& message, std::span<std::byte> buffer,
                        std::function<void(ucs_status_t)> done) {
  ucp_request_param_t params = new_operation(std::move(done));
  params.cb.recv_am = [](void* request, ucs_status_t status, size_t /*size*/, void* operation) {
    finish(operation, request, status);
  };
  ucs_status_ptr_t request = SLUICE_UCX(ucp_am_recv_data_nbx)(worker_.get(), message.descriptor,
                                                              buffer.data(), buffer.size(), &params);
  if (!UCS_PTR_IS_PTR(request)) finish(params.user_data, nullptr, UCS_PTR_STATUS(request));
}

void UcxWorker::drop(const Message& message) {
  if (message.descriptor != nullptr) SLUICE_UCX(ucp_am_data_release)(worker_.get(), message.descriptor);
}

UcxWorker::Events UcxWorker::progress(double seconds) {
  const bool has_events = !events_.messages.empty() || !events_.failures.empty();
  if (SLUICE_UCX(ucp_worker_progress)(worker_.get()) == 0 && !has_events &&
      SLUICE_UCX(ucp_worker_arm)(worker_.get()) == UCS_OK) {
    pollfd waited{.events = POLLIN};
    check(SLUICE_UCX(ucp_worker_get_efd)(worker_.get(), &waited.fd), "wait");
    poll(&waited, 1, static_cast<int>(1000 * (operations_.empty() ? seconds : kBusyPollSeconds)));
  }
  return std::exchange(events_, {});
}

void UcxWorker::interrupt() { SLUICE_UCX(ucp_worker_signal)(worker_.get()); }

ucp_request_param_t UcxWorker::new_operation(std::function<void(ucs_status_t)> done) {
  const auto place = operations_.insert(operations_.end(), {this, std::move(done)});
  place->place = place;
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .user_data = &*place};
}

void UcxWorker::finish(void* operation, void* request, ucs_status_t status) {
  const Operation& finished = *static_cast<Operation*>(operation);
  finished.done(status);
  finished.worker->operations_.erase(finished.place);
  if (request != nullptr) SLUICE_UCX(ucp_request_free)(request);
}

ucs_status_t UcxWorker::on_message(void* self, const void* header, size_t header_size, void* data,
                                   size_t size, const ucp_am_recv_param_t* param) {
  UcxWorker& worker = *static_cast<UcxWorker*>(self);
  const bool is_large = (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
  if (!is_large && size > worker.max_message_bytes_) return UCS_OK;
  const auto copy = [](const void* start, size_t count) {
    return std::vector(static_cast<const std::byte*>(start), static_cast<const std::byte*>(start) + count);
  };
  worker.events_.messages.push_back(
      {.sender = (param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0 ? param->reply_ep : nullptr,
       .header = copy(header, header_size),
       .size = size,
       .data = copy(data, is_large ? 0 : size),
       .descriptor = is_large ? data : nullptr});
  return is_large ? UCS_INPROGRESS : UCS_OK;
}

}  // namespace sluice::engine
