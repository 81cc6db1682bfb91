// Dialects as YAML files: the built-in dialects.yaml, and those of --tool-parser-plugin.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "chat/dialects/dialect.h"

namespace sluice::chat {

inline constexpr std::string_view kNoPythonPlugins =
    "sluice runs no Python. Describe the dialect in a YAML file, as docs/dialect-files.md shows.";

// Throws ConfigError, naming the file and the line.
std::vector<Dialect> read_dialect_files(std::span<const std::filesystem::path> files);

}  // namespace sluice::chat
