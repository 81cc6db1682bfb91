// The index of a checkpoint that is split over several safetensors files.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>

namespace sluice::checkpoint {

inline constexpr std::string_view kSingleWeightsFile = "model.safetensors";
inline constexpr std::string_view kShardIndexFile = "model.safetensors.index.json";

class ShardIndex {
 public:
  // Throws std::runtime_error with one line that names the cause and the remedy.
  explicit ShardIndex(const std::filesystem::path& file);

  // Each is a relative path that stays inside the index's folder.
  std::set<std::string> files() const;
  // Empty for a tensor that is not listed.
  std::string file_of(const std::string& tensor) const;

 private:
  std::map<std::string, std::string> files_;  // by tensor
};

}  // namespace sluice::checkpoint
