#include "server/tracing/span.h"

#include <charconv>
#include <optional>
#include <protozero/pbf_writer.hpp>
#include <random>

#include "text/utf8.h"

namespace sluice::server {
namespace {

using protozero::pbf_writer;

// Field numbers of opentelemetry-proto, by message.
namespace field {
constexpr int kRequestResourceSpans = 1;
constexpr int kResource = 1, kScopeSpans = 2;
constexpr int kResourceAttribute = 1;
constexpr int kSpan = 2;
constexpr int kTraceId = 1, kSpanId = 2, kTraceState = 3, kParentSpanId = 4, kName = 5, kKind = 6;
constexpr int kStartTime = 7, kEndTime = 8, kAttribute = 9, kStatus = 15;
constexpr int kStatusCode = 3;
constexpr int kKey = 1, kValue = 2;
constexpr int kStringValue = 1, kIntValue = 3, kDoubleValue = 4;
}  // namespace field

constexpr int kServerKind = 2;
constexpr int kErrorStatus = 2;

struct Parent {
  std::string trace_id;
  std::string span_id;
  bool sampled = false;
};

std::optional<std::string> from_hex(std::string_view digits) {
  std::string bytes;
  for (; !digits.empty(); digits.remove_prefix(2)) {
    unsigned char byte = 0;
    const std::string pair(digits.substr(0, 2));
    const char* end = pair.data() + pair.size();
    if (pair.size() < 2 || std::from_chars(pair.data(), end, byte, 16).ptr != end) return {};
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

// W3C Trace Context has a malformed header ignored, so that the request starts a trace of its own.
std::optional<Parent> read_parent(std::string_view header) {
  constexpr size_t kLength = 55;
  if (header.size() < kLength || header[2] != '-' || header[35] != '-' || header[52] != '-') return {};
  if (header.size() > kLength && (header.starts_with("00") || header[kLength] != '-')) return {};
  const auto version = from_hex(header.substr(0, 2));
  const auto trace_id = from_hex(header.substr(3, 32));
  const auto span_id = from_hex(header.substr(36, 16));
  const auto flags = from_hex(header.substr(53, 2));
  if (!version || version == "\xff" || !trace_id || !span_id || !flags) return {};
  if (trace_id == std::string(16, '\0') || span_id == std::string(8, '\0')) return {};
  return Parent{*trace_id, *span_id, (flags->front() & 1) != 0};
}

std::string random_bytes(size_t count) {
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

template <typename Value>
void add_attribute(pbf_writer& owner, int number, const char* key, const Value& value) {
  pbf_writer attribute(owner, number);
  attribute.add_string(field::kKey, key);
  pbf_writer any(attribute, field::kValue);
  if constexpr (std::is_integral_v<Value>) {
    any.add_int64(field::kIntValue, value);
  } else if constexpr (std::is_floating_point_v<Value>) {
    any.add_double(field::kDoubleValue, value);
  } else {
    // A collector drops the whole batch for one string that is not UTF-8.
    any.add_string(field::kStringValue, text::to_valid_utf8(value));
  }
}

void add_attributes(pbf_writer& out, const Span& span) {
  const llm::FinishedRequestStats& stats = span.stats;
  const auto add = [&](const char* key, const auto& value) {
    add_attribute(out, field::kAttribute, key, value);
  };
  if (!span.context->request_id.empty()) add("gen_ai.request.id", span.context->request_id);
  add("gen_ai.request.max_tokens", stats.max_tokens);
  add("gen_ai.request.n", stats.n);
  add("gen_ai.request.temperature", stats.temperature);
  add("gen_ai.request.top_p", stats.top_p);
  add("gen_ai.usage.prompt_tokens", stats.prompt_tokens);
  add("gen_ai.usage.completion_tokens", stats.output_tokens);
  add("gen_ai.latency.time_in_queue", stats.queued);
  add("gen_ai.latency.time_to_first_token", stats.queued + stats.prefill);
  add("gen_ai.latency.time_in_model_prefill", stats.prefill);
  add("gen_ai.latency.time_in_model_decode", stats.decode);
  add("gen_ai.latency.time_in_model_inference", stats.prefill + stats.decode);
  add("gen_ai.latency.e2e", stats.queued + stats.prefill + stats.decode);
}

void add_span(pbf_writer& scope, const Span& span) {
  const llm::FinishedRequestStats& stats = span.stats;
  const std::optional<Parent> parent = read_parent(span.context->traceparent);
  const int64_t end = std::chrono::nanoseconds(span.end.time_since_epoch()).count();
  pbf_writer out(scope, field::kSpan);
  out.add_bytes(field::kTraceId, parent ? parent->trace_id : random_bytes(16));
  out.add_bytes(field::kSpanId, random_bytes(8));
  if (parent) {
    out.add_string(field::kTraceState, text::to_valid_utf8(span.context->tracestate));
    out.add_bytes(field::kParentSpanId, parent->span_id);
  }
  out.add_string(field::kName, "llm_request");
  out.add_enum(field::kKind, kServerKind);
  out.add_fixed64(field::kStartTime,
                  end - static_cast<int64_t>((stats.queued + stats.prefill + stats.decode) * 1e9));
  out.add_fixed64(field::kEndTime, end);
  add_attributes(out, span);
  if (stats.finished.reason == FinishReason::kFailed)
    pbf_writer(out, field::kStatus).add_enum(field::kStatusCode, kErrorStatus);
}

}  // namespace

bool is_sampled(const TraceContext& context) {
  const std::optional<Parent> parent = read_parent(context.traceparent);
  return !parent || parent->sampled;
}

std::string encode_spans(std::span<const Span> spans, std::string_view service_name) {
  std::string bytes;
  {  // A message's length is written when its writer is destroyed.
    pbf_writer request(bytes);
    pbf_writer resource_spans(request, field::kRequestResourceSpans);
    {
      pbf_writer resource(resource_spans, field::kResource);
      add_attribute(resource, field::kResourceAttribute, "service.name", service_name);
    }
    pbf_writer scope(resource_spans, field::kScopeSpans);
    for (const Span& span : spans) add_span(scope, span);
  }
  return bytes;
}

}  // namespace sluice::server
