// Paths that come from a user, a downloaded file or a server.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace sluice::checkpoint {

// No shell expands the "~" of a path in a config file or in a container's settings.
std::filesystem::path expand_home(const std::string& path);

// Whether `name` stays inside any folder that it is joined to.
bool is_contained_path(std::string_view name);

}  // namespace sluice::checkpoint
