// A file that cannot be used.
#pragma once

#include <stdexcept>

namespace sluice::media {

// The message completes a sentence that begins with the file's name, and may be shown to its sender.
class BadMedia : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace sluice::media
