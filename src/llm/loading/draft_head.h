// Decides whether a model runs with a draft head. A head changes no reply, so one that cannot be used is left
// out with a message, and never stops start-up.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "llm/loading/backend_choice.h"
#include "models/model.h"

namespace sluice::llm {

// What --speculative-config asks for. At most one is set.
struct DraftFiles {
  std::optional<models::DraftHeadOptions> head;
  std::filesystem::path model;  // of a draft model
  std::string warning;
};

// `source` is that of the target's weights. Without `download`, only configs are fetched, for measuring.
DraftFiles locate_draft_files(const EngineArgs& args, models::WeightSource source, bool download);

// Puts the model's head into its graph, its profile and the engine's options, if the backend runs it and
// memory allows. Otherwise it takes the head from the model. Returns why one is not used, or nothing. The
// speculation options must be set. `encoder_bytes` is as for plan_memory.
std::string add_draft_head(const EngineArgs& args, models::Model& model, ChosenBackend& chosen,
                           size_t encoder_bytes);

}  // namespace sluice::llm
