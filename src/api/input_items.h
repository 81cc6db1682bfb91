// OpenAI's GET /v1/responses/{id}/input_items.
#pragma once

#include <string_view>

#include "api/query.h"

namespace sluice::api {

// `input` is that of a StoredResponse. Throws RequestError.
json::object input_item_page(std::string_view response_id, std::string_view input, const Query& query);

}  // namespace sluice::api
