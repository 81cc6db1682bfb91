// vLLM's tokens-in, tokens-out routes: /inference/v1/generate, and /render, which produces its requests.
#pragma once

#include <span>

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

Call read_generate(const Field& body, const Context& context);

// `sampling` is the request's, with the defaults filled in.
json::object generate_request(const GenerateRequest& request, const SamplingParams& sampling,
                              std::span<const int32_t> prompt, const Context& context, bool streams);

}  // namespace sluice::api
