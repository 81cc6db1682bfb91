// Names the keys of a flag's JSON object that sluice does not read.
#pragma once

#include <initializer_list>
#include <string_view>

#include "api/field.h"

namespace sluice::cli {

// Logs those that are not among `known`, if any. The object may be absent.
void note_unused_keys(const api::Field& object, std::initializer_list<std::string_view> known);

}  // namespace sluice::cli
