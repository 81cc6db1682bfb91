// Finds a draft head, in the model's checkpoint or in one of its own.
#pragma once

#include <optional>

#include "models/families/family.h"
#include "models/folder_weights.h"
#include "models/heads/head_builder.h"

namespace sluice::models {

struct HeadCheckpoint {
  const Weights& text_model;
  const FolderWeights* folder = nullptr;  // null for a GGUF file
  WeightSource source = WeightSource::kFiles;
};

// `family` and `own` are the target's. Nothing if no path is named and `own` has no head that the family
// builds. Throws as models::load does.
std::optional<DraftHead> load_draft_head(const Target& target, const Family& family,
                                         const HeadCheckpoint& own, const DraftHeadOptions& options);

}  // namespace sluice::models
