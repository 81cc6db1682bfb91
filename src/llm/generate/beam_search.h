// Beam search over the engine. Each step submits every beam as a request for one token and its likeliest
// alternatives, and the prefix cache spares what the beams have in common.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/request.h"
#include "llm/generate/generate_stream.h"

namespace sluice::llm {

struct BeamOptions {
  size_t width = 1;
  float length_penalty = 1;
  int forced_tokens = 0;  // that every beam starts with, and that its length leaves out
  // Ends when no beam scores better than the completed ones, though one still might later, as transformers
  // does by default.
  bool stops_early = false;
  // May be empty. Makes the guide that adjusts the logits after a beam's tokens.
  std::function<std::shared_ptr<Guide>(std::span<const Token> beam)> make_guide;
};

// `choices` have one prompt, and are no more than the width. The beams take the places in `group` from
// `first` on. When the search ends, each choice's guide and listener are given a beam's tokens, best first.
void start_beam_search(std::shared_ptr<SequenceGroup> group, size_t first,
                       std::vector<engine::Request> choices, BeamOptions options);

}  // namespace sluice::llm
