// Reads a text file as editors save it.
#pragma once

#include <filesystem>
#include <string>

namespace sluice::chat {

// Empty for a file that is not there. Throws std::runtime_error for one that cannot be read as UTF-8.
std::string read_file(const std::filesystem::path& file);

}  // namespace sluice::chat
