// The checks of a request that need no model. They throw RequestError, naming the field and the value.
#pragma once

#include <string>

#include "sluice/generate_request.h"
#include "sluice/pooling.h"
#include "sluice/speech.h"

namespace sluice::llm {

// Numbers and counts. Every request passes through these. `prefix` goes before the names of the fields.
void validate(const SamplingParams& sampling, const std::string& prefix = {});
void validate(const GenerateRequest& request);
void validate(const PoolingRequest& request);
void validate(const TranscriptionRequest& request);

// Text and conversations, for LLM's callers. The server skips these: its JSON readers have made the same
// checks, and it then adds to the cache salt, the tools and the messages.
void validate_contents(const Input& input, const std::string& field);
void validate_contents(const GenerateRequest& request);
void validate_contents(const PoolingRequest& request);
void validate_contents(const TranscriptionRequest& request);

}  // namespace sluice::llm
