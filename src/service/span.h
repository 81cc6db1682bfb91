// A sequence's trace span, and its OTLP encoding.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "service/observer.h"
#include "service/recording.h"

namespace sluice::service {

struct Span {
  std::shared_ptr<const Origin> origin;
  SequenceReport report;
  std::chrono::system_clock::time_point end;
};

// False if the caller's own trace is not being sampled.
bool is_sampled(const Origin& origin);

// An ExportTraceServiceRequest in protobuf's wire format.
std::string encode_spans(std::span<const Span> spans, std::string_view service_name);

}  // namespace sluice::service
