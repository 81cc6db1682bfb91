// A model's folder: its config files and its weights.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "graph/tensor.h"

namespace sluice::checkpoint {

using Tensors = std::map<std::string, Tensor, std::less<>>;

// Everything here throws std::runtime_error with one line that names the cause and the remedy.

// A config file's text without its byte-order mark, or nothing when the file is absent.
std::optional<std::string> read_text(const std::filesystem::path& file, bool may_be_pipe = false);

// Maps the folder's safetensors, sharded or not, and checks every tensor's extent against its file.
Tensors open_weights(const std::filesystem::path& folder);

// Whether the folder has weights in any format, even such as cannot be loaded.
bool has_weight_files(const std::filesystem::path& folder);

// Empty for a tensor that was not read from a file.
std::filesystem::path file_of(const Tensor& tensor);

// Text that changes whenever the folder's config.json or weights do, made without reading the weights.
std::string fingerprint(const std::filesystem::path& folder);

}  // namespace sluice::checkpoint
