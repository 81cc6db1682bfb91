// vLLM's routes for tokens in and tokens out: /inference/v1/generate, and /render, which writes its requests.
#pragma once

#include <span>

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

Call read_generate(const Field& body, const Context& context);

// `sampling` is the generation's, with its defaults filled in.
json::object generate_request(const GenerateRequest& generation, const SamplingParams& sampling,
                              std::span<const int32_t> prompt, const Context& context, bool streams);

}  // namespace sluice::api
