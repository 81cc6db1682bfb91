// A sequence's trace span, and its OTLP encoding.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "llm/stat_logger.h"

namespace sluice::server {

// From the client's headers.
struct TraceContext {
  std::string request_id;
  std::string traceparent;
  std::string tracestate;
};

struct Span {
  std::shared_ptr<const TraceContext> context;
  llm::FinishedRequestStats stats;
  std::chrono::system_clock::time_point end;
};

// False if the caller's own trace is not being sampled.
bool is_sampled(const TraceContext& context);

// An ExportTraceServiceRequest in protobuf's wire format.
std::string encode_spans(std::span<const Span> spans, std::string_view service_name);

}  // namespace sluice::server
