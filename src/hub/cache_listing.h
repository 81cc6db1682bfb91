// The models in the hub cache.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace sluice::hub {

struct CachedModel {
  std::string name;  // as MODEL is typed: a hub id, or for a GGUF file the id and the file's name
  std::string revision;
  std::filesystem::path location;  // a folder or a GGUF file
  uint64_t bytes = 0;
};

// One for each snapshot that has a config.json, and for each GGUF model, in order of name.
std::vector<CachedModel> list_cache(const std::filesystem::path& cache);

}  // namespace sluice::hub
