// Which dialect a server speaks: the template's, unless flags say otherwise.
#pragma once

#include <string_view>

#include "chat/dialects/dialect.h"
#include "chat/processor.h"

namespace sluice::chat {

// Both throw RequestError for a name that is not known, with those that are.
const Dialect& dialect_named(std::string_view name, std::string_view flag);
Dialect choose_dialect(std::string_view chat_template, const Options& options);

}  // namespace sluice::chat
