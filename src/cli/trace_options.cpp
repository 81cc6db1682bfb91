#include "cli/trace_options.h"

#include <fmt/core.h>

#include <cstdlib>

#include "api/field.h"
#include "api/hosted_tools.h"
#include "api/query.h"
#include "sluice/error.h"

namespace sluice::cli {
namespace {

std::string variable(const char* name, const std::string& fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

// The variable holds NAME=VALUE pairs with commas between, and its values are percent-encoded.
std::vector<std::string> trace_headers() {
  const char* name = variable("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "").empty()
                         ? "OTEL_EXPORTER_OTLP_HEADERS"
                         : "OTEL_EXPORTER_OTLP_TRACES_HEADERS";
  const std::string pairs = variable(name, "");
  const auto trimmed = [](std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    return text.substr(0, text.find_last_not_of(' ') + 1);
  };
  json::value headers = json::object();
  for (const std::string_view pair : words(pairs, ',')) {
    const size_t sign = pair.find('=');
    if (sign == std::string_view::npos)
      throw UsageError(fmt::format("{} must be NAME=VALUE pairs, with commas between", name));
    headers.get_object()[trimmed(pair.substr(0, sign))] =
        api::percent_decoded(trimmed(pair.substr(sign + 1)));
  }
  try {
    return api::read_headers(api::Field(headers, name));
  } catch (const RequestError& error) {
    throw UsageError(error.what());
  }
}

}  // namespace

server::TraceOptions trace_options(const Settings& settings) {
  const std::string endpoint = settings.text("--otlp-traces-endpoint");
  if (endpoint.empty()) return {};
  const std::string protocol =
      variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", variable("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"));
  if (protocol != "grpc" && protocol != "http/protobuf") {
    throw UsageError(
        fmt::format("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, but is {}",
                    api::excerpt(protocol)));
  }
  const size_t scheme_end = endpoint.find("://");
  const bool has_scheme = scheme_end != std::string::npos;
  const std::string scheme = has_scheme ? endpoint.substr(0, scheme_end) : "grpc";
  const std::string rest = has_scheme ? endpoint.substr(scheme_end + 3) : endpoint;
  if (rest.empty() || (scheme != "grpc" && scheme != "http" && scheme != "https")) {
    throw UsageError(
        fmt::format("--otlp-traces-endpoint must be HOST:PORT or a grpc, http or https URL, but is {}",
                    api::excerpt(endpoint)));
  }
  const bool grpc = protocol == "grpc";
  return {(scheme == "https" ? "https://" : "http://") + (grpc ? rest.substr(0, rest.find('/')) : rest), grpc,
          variable("OTEL_SERVICE_NAME", "sluice"), trace_headers()};
}

}  // namespace sluice::cli
