#include "base/available_memory.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <optional>
#include <string_view>

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The number after `key` in a file of words, or with no key its first word.
std::optional<size_t> read_number(const fs::path& file, std::string_view key = {}) {
  std::ifstream stream(file);
  for (std::string word; !key.empty() && stream >> word && word != key;) {
  }
  size_t number = 0;
  return stream >> number ? std::optional(number) : std::nullopt;
}

// A cgroup's page cache can be dropped, so only its anonymous memory counts as used.
size_t cgroup_headroom(const fs::path& folder, const char* limit_file, std::string_view used_key) {
  const std::optional<size_t> limit = read_number(folder / limit_file);
  return limit ? *limit - std::min(*limit, read_number(folder / "memory.stat", used_key).value_or(0))
               : SIZE_MAX;
}

}  // namespace

size_t available_memory(const fs::path& root) {
  size_t available = read_number(root / "proc/meminfo", "MemAvailable:").value_or(SIZE_MAX / 1024) * 1024;
  const fs::path mount = root / "sys/fs/cgroup";
  available = std::min(available, cgroup_headroom(mount / "memory", "memory.limit_in_bytes", "total_rss"));
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (fs::path group = line.substr(4);; group = group.parent_path()) {
      available = std::min(available, cgroup_headroom(mount / group, "memory.max", "anon"));
      if (!group.has_relative_path()) break;
    }
  }
  return available;
}

std::string bytes_text(size_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  const bool is_large = mebibytes >= 1024;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s", is_large ? mebibytes / 1024 : mebibytes,
                is_large ? "GiB" : "MiB");
  return text.data();
}

}  // namespace sluice
