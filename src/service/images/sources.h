// Where a request's images may come from.
#pragma once

#include <filesystem>
#include <vector>

#include "conversation/conversation.h"

namespace sluice::service {

struct MediaSources {
  std::vector<std::string> domains;  // hosts, and the private addresses or ranges that they may resolve to
  std::filesystem::path folder;      // with no link in it; empty for none
};

// The file behind the image's URL. May block for some seconds. Throws RequestError.
std::string read_image_file(const Image& image, const MediaSources& sources);

}  // namespace sluice::service
