// Beam search over the engine. Each step submits every beam as a request for one token and its likeliest
// alternatives, and the prefix cache spares what the beams have in common.
#pragma once

#include <memory>
#include <vector>

#include "engine/request.h"
#include "llm/generate/generate_stream.h"

namespace sluice::llm {

// `choices` have one prompt, and their number is the beam width. They take the places in `group` from `first`
// on. When the search ends, each one's guide and listener are given a beam's tokens, the best beam first.
void start_beam_search(std::shared_ptr<SequenceGroup> group, size_t first,
                       std::vector<engine::Request> choices, float length_penalty);

}  // namespace sluice::llm
