// xgrammar's structural tags, which mix free text with parts that are constrained, as Lark.
#pragma once

#include <functional>
#include <string>

#include "chat/schema.h"

namespace sluice::chat {

// Gives the schema that is to be enforced, with llguidance's options. Throws std::runtime_error.
using PrepareSchema = std::function<json::value(json::value schema)>;

// Takes the form with `format`, or the older one with `structures` and `triggers`. Throws std::runtime_error
// with the cause.
std::string structural_tag_to_lark(const json::value& tag, const PrepareSchema& prepare);

}  // namespace sluice::chat
