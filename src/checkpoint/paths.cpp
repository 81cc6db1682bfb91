#include "checkpoint/paths.h"

#include <algorithm>
#include <cstdlib>

namespace sluice::checkpoint {

std::filesystem::path expand_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  const char* home = std::getenv("HOME");
  return (home != nullptr && *home != '\0' ? home : ".") + path.substr(1);
}

bool is_contained_path(std::string_view name) {
  const std::filesystem::path path(name);
  return !name.empty() && path.is_relative() &&
         std::ranges::none_of(name, [](unsigned char c) { return c < ' '; }) &&
         std::none_of(path.begin(), path.end(), [](const auto& part) { return part == ".."; });
}

}  // namespace sluice::checkpoint
