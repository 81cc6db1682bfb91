// Where traces go, from --otlp-traces-endpoint and OpenTelemetry's own variables.
#pragma once

#include "cli/settings.h"
#include "server/tracing/tracer.h"

namespace sluice::cli {

// Throws UsageError.
server::TraceOptions trace_options(const Settings& settings);

}  // namespace sluice::cli
