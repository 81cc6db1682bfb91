// Renders tools as the TypeScript types that gpt-oss was trained on. The odd spacing is part of the format.
#pragma once

#include <string>

#include "chat/schema.h"

namespace sluice::chat {

// `tools` are objects with "name", "description" and perhaps "parameters".
std::string typescript_namespace(std::string_view name, std::string_view description,
                                 const json::array& tools);

}  // namespace sluice::chat
