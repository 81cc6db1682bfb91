// YAML files of flags. Everything here throws UsageError.
#pragma once

#include <yaml-cpp/mark.h>
#include <yaml-cpp/node/node.h>

#include <string>
#include <string_view>

#include "cli/settings.h"

namespace sluice::cli {

// The map that is the file's one document, or null if it has none. `flag` named the file, and `form` shows
// one of its entries.
YAML::Node load_yaml_map(std::string_view flag, const std::string& path, std::string_view form);
UsageError fault_at(const std::string& path, const YAML::Mark& mark, std::string_view what);

// A key, with its dashes.
std::string flag_spelling(const std::string& key);
void read_config_entry(const std::string& spelling, const YAML::Node& node, Settings& settings);

}  // namespace sluice::cli
