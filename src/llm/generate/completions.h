// Folds a stream of outputs into whole results.
#pragma once

#include <vector>

#include "sluice/request_stream.h"

namespace sluice::llm {

// Waits for the `n` choices of each input. Throws as soon as one fails: RequestError if its grammar was at
// fault, and else std::runtime_error.
std::vector<CompletionOutput> collect_completions(RequestStream& stream, int n);

}  // namespace sluice::llm
