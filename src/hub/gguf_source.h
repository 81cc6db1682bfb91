// Resolves a MODEL argument to a GGUF file.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "hub/hub.h"

namespace sluice::hub {

// By its name. Repositories keep vision projectors, draft heads and calibration data beside the models.
bool is_gguf_model(const std::string& path);

// Whether MODEL is one of: a file; a folder of GGUF files without config.json; FOLDER:QUANT; REPO:QUANT;
// REPO/FILE.gguf; or a repository whose name ends in -GGUF.
bool is_gguf(const std::string& typed);

// The file, or its first part, downloaded if need be. Throws as locate_model does.
std::filesystem::path locate_gguf(const std::string& typed, const HubOptions& options);

// Every part of the one model among `listed` that `quantization` names, in any letter case. When that is
// empty, the only model, or else the Q4_K_M. Throws ModelUnavailable naming `source` and what it does have.
std::vector<std::string> choose_gguf(const std::vector<std::string>& listed, const std::string& quantization,
                                     const std::string& source);

// Text that changes whenever the model's files do, made without reading them.
std::string gguf_fingerprint(const std::filesystem::path& file);

}  // namespace sluice::hub
