// Qwen4's hashed n-gram embeddings.
#pragma once

#include <string>

#include "models/builder.h"

namespace sluice::models {

// `prefix` is that of ple_embedding, and `index` counts the layers that have one.
Value ngram_embedding(Builder& b, const std::string& prefix, int index);

}  // namespace sluice::models
