// Joining the chunks of a chat's or a completion's stream.
#pragma once

#include "api/json.h"

namespace sluice::api {

// One chunk that says all that these server-sent events do. They are of a single choice. Empty for none.
json::object joined_chunks(std::string_view events);

}  // namespace sluice::api
