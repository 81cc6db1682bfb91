// POST /v1/completions.
#pragma once

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

Call read_completion(const Field& body, const Context& context);

}  // namespace sluice::api
