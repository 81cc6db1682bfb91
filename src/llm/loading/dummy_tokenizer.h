// A tokenizer for dummy weights whose folder has none.
#pragma once

#include <filesystem>

#include "chat/assets.h"

namespace sluice::llm {

// Encodes each byte as a token, and has a word for every other id of the config's vocabulary. Its chat
// template is a plain one.
chat::Assets dummy_assets(const std::filesystem::path& folder);

}  // namespace sluice::llm
