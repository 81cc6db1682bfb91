// Where a request's images may come from.
#pragma once

#include <chrono>
#include <filesystem>
#include <vector>

#include "sluice/conversation.h"

namespace sluice::llm {

struct MediaSources {
  std::vector<std::string> domains;  // hosts, and the private addresses or ranges that they may resolve to
  std::filesystem::path folder;      // with no link in it; empty for none
};

// Reads the files behind one prompt's URLs, which share a limit of bytes and one of time.
class ImageReader {
 public:
  explicit ImageReader(const MediaSources& sources);

  // May block for some seconds. Throws RequestError.
  std::string read(const Image& image);

 private:
  const MediaSources& sources_;
  std::chrono::steady_clock::time_point deadline_;
  size_t bytes_ = 0;  // that did not come in the request's body
};

}  // namespace sluice::llm
