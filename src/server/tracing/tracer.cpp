#include "server/tracing/tracer.h"

#include <fmt/core.h>

#include <utility>

#include "base/log.h"
#include "net/http.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxQueuedSpans = 4096;
constexpr auto kInterval = std::chrono::seconds(1);
constexpr int kTimeoutSeconds = 3;
constexpr int kMaxExportSeconds = 10;  // OpenTelemetry's default; a shutdown waits for it

// A gRPC message follows a byte that says it is not compressed, and its length.
std::string grpc_frame(const std::string& message) {
  std::string frame(1, '\0');
  for (int shift = 24; shift >= 0; shift -= 8) frame += static_cast<char>(message.size() >> shift);
  return frame + message;
}

}  // namespace

Tracer::Tracer(TraceOptions options) : options_(std::move(options)), thread_([this] { run(); }) {}

Tracer::~Tracer() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopped_.notify_one();
  thread_.join();
}

void Tracer::add(Span span) {
  const std::lock_guard lock(mutex_);
  if (queue_.size() < kMaxQueuedSpans) queue_.push_back(std::move(span));
}

void Tracer::run() {
  bool failing = false;
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    last = stopped_.wait_for(lock, kInterval, [this] { return stopping_; });
    const std::vector<Span> spans = std::exchange(queue_, {});
    lock.unlock();
    if (spans.empty()) continue;
    try {
      send(spans);
      failing = false;
    } catch (const std::exception& error) {
      if (!std::exchange(failing, true))
        log::warning(
            fmt::format("traces are dropped until --otlp-traces-endpoint takes them: {}", error.what()));
    }
  }
}

void Tracer::send(const std::vector<Span>& spans) const {
  net::Request request{.url = options_.url,
                       .headers = options_.headers,
                       .body = encode_spans(spans, options_.service_name),
                       .content_type = "application/x-protobuf",
                       .follow_redirects = false,
                       .connect_seconds = kTimeoutSeconds,
                       .stall_seconds = kTimeoutSeconds,
                       .total_seconds = kMaxExportSeconds};
  if (options_.grpc) {
    request.url += "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
    request.headers.emplace_back("TE: trailers");
    request.body = grpc_frame(*request.body);
    request.content_type = "application/grpc";
    request.http2 = true;
  }
  const net::Response response = net::send(request);
  if (!response.ok()) throw std::runtime_error(fmt::format("it answered with HTTP {}", response.status));
  if (options_.grpc && response.header("grpc-status") != "0") {
    throw std::runtime_error(fmt::format("it answered with gRPC status {}: {}",
                                         net::excerpt(response.header("grpc-status")),
                                         net::excerpt(response.header("grpc-message"))));
  }
}

}  // namespace sluice::server
