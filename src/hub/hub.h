// Turns what the user typed as MODEL into a folder, downloading from the Hugging Face hub when needed.
#pragma once

#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "hub/hub_options.h"

namespace sluice::hub {

// The hub denied access to the model, does not have it, or is unreachable and no copy is cached.
class ModelUnavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// `model` is a folder or file, which is returned as it is, or a hub id. Throws ModelUnavailable, or
// std::runtime_error for other faults, with one line that names the cause and the remedy. The result is empty
// if HubOptions::approve refuses.
std::filesystem::path locate_model(const std::string& model, const HubOptions& options);

// Given the path of every file in a repository, returns those that are wanted. It may throw.
using FileChooser = std::function<std::vector<std::string>(const std::vector<std::string>& listed)>;

// Downloads the chosen files of a hub repository and returns the folder that they are in. Offline, the
// chooser sees only the files that are cached. Throws as locate_model does.
std::filesystem::path fetch_files(const std::string& id, const FileChooser& choose,
                                  const HubOptions& options);

}  // namespace sluice::hub
