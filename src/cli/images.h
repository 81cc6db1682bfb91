// Images, from the flags.
#pragma once

#include "cli/settings.h"
#include "models/model.h"
#include "service/service.h"

namespace sluice::cli {

// With its image encoder, where the flags allow that and it can be read.
models::Model load_with_images(const Settings& settings, const std::filesystem::path& location,
                               models::LoadOptions options);

// Null for a model that reads text only.
std::shared_ptr<service::Images> make_images(const Settings& settings, const models::Model& model);

// With steps that are large enough for an image that must be computed in one, beside the running streams.
Settings with_room_for_images(Settings settings, const models::Model& model);

}  // namespace sluice::cli
