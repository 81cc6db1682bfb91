#include "cli/trace_options.h"

#include <fmt/core.h>

#include <cstdlib>

#include "api/field.h"

namespace sluice::cli {
namespace {

std::string variable(const char* name, const std::string& fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

}  // namespace

server::TraceOptions trace_options(const Settings& settings) {
  const std::string endpoint = settings.text("--otlp-traces-endpoint");
  if (endpoint.empty()) return {};
  const std::string protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc");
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
          variable("OTEL_SERVICE_NAME", "sluice")};
}

}  // namespace sluice::cli
