// Sends spans to an OpenTelemetry collector, from a thread of its own.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "server/tracing/span.h"

namespace sluice::server {

struct TraceOptions {
  std::string url;  // http or https; empty for no traces
  bool grpc = true;
  std::string service_name;
  std::vector<std::string> headers;  // as "name: value"
};

class Tracer {
 public:
  explicit Tracer(TraceOptions options);
  // Sends what is left.
  ~Tracer();

  // Never waits for the collector: spans beyond the queue's size are dropped.
  void add(Span span);

 private:
  void run();
  void send(const std::vector<Span>& spans) const;

  TraceOptions options_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  std::vector<Span> queue_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace sluice::server
