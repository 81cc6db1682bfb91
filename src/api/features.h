// The `features` of a generate request: the images that its placeholder tokens stand for.
#pragma once

#include <span>

#include "api/field.h"
#include "sluice/generate_request.h"

namespace sluice::api {

struct PlacedImage {
  const Image& image;
  std::string hash;  // of its pixels
  int offset = 0;    // in the prompt
  int rows = 0;      // of its grid of tokens
  int columns = 0;
};

// `body` is the request that was rendered. Null if there are no images.
json::value features_of(std::span<const PlacedImage> images, std::string_view mm_processor_kwargs,
                        const Field& body);

void read_features(const Field& features, GenerateRequest& request);

}  // namespace sluice::api
