// POST /infill, llama.cpp's route for fill-in-the-middle, which editor plug-ins such as llama.vim use.
#pragma once

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

Call read_infill(const Field& body, const Context& context);

}  // namespace sluice::api
