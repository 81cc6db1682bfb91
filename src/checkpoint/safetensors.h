// The safetensors format: a length, a JSON table of tensors, and their bytes.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"

namespace sluice::checkpoint {

inline constexpr std::string_view kSingleWeightsFile = "model.safetensors";
inline constexpr std::string_view kShardIndexFile = "model.safetensors.index.json";

Tensors open_safetensors(const std::filesystem::path& file);

// The files that a shard index names, each a relative path that stays inside the index's folder.
std::set<std::string> read_shard_names(const std::filesystem::path& index);

// Whether `name`, which came from a downloaded file or a server, stays inside any folder it is joined to.
bool is_contained_path(std::string_view name);

}  // namespace sluice::checkpoint
