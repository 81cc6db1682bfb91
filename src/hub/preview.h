// A model's folder as it will be after a download, made from the files' headers alone.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "hub/hub_api.h"

namespace sluice::hub {

// A temporary folder with a link to each file of `snapshot`, and a sparse file for each of `missing`. The
// usual loader can then check and measure the model.
class Preview {
 public:
  Preview(const HubApi& hub, const std::string& commit, const std::filesystem::path& snapshot,
          const std::vector<std::string>& missing);

  const std::filesystem::path& folder() const { return folder_.path; }
  uint64_t missing_bytes() const { return missing_bytes_; }
  const std::string& no_headers_cause() const { return no_headers_cause_; }

 private:
  struct TemporaryFolder {
    TemporaryFolder();
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder();

    std::filesystem::path path;
  };

  TemporaryFolder folder_;
  uint64_t missing_bytes_ = 0;
  std::string no_headers_cause_;
};

}  // namespace sluice::hub
