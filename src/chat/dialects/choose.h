// Selects the tool parser and reasoning parser: from the options, or else the chat template.
#pragma once

#include <string_view>

#include "chat/dialects/dialect.h"
#include "chat/processor.h"

namespace sluice::chat {

// Both throw RequestError for an unknown name, listing the known ones. The result of `choose_dialect` owns
// what it needs of the plug-ins.
const Dialect& dialect_named(std::string_view name, std::string_view flag, std::span<const Dialect> plugins);
Dialect choose_dialect(std::string_view chat_template, const Options& options);

}  // namespace sluice::chat
