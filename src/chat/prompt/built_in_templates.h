// Chat templates for models whose publishers ship a Python encoder in place of one.
#pragma once

#include <string_view>

#include "chat/assets.h"

namespace sluice::chat {

// `name` is a model type or a --tokenizer-mode. Does nothing if no template has that name.
void use_built_in_template(std::string_view name, Assets& assets);
// `version` is that of the model's tekken.json.
void use_mistral_template(int version, Assets& assets);

}  // namespace sluice::chat
