// Reads sentence-transformers' files: modules.json (Pooling, Dense, Normalize) and sentence_bert_config.json.
#pragma once

#include <filesystem>

#include "models/pooling.h"

namespace sluice::models {

// Reads max_seq_length and do_lower_case, if `folder` has them.
void read_sentence_bert_config(const std::filesystem::path& folder, PoolingRules& rules);

// Sets an embedding model's pooling types, head and activation. Does nothing without a modules.json.
void read_sentence_modules(const std::filesystem::path& folder, PoolingModel& model);

}  // namespace sluice::models
