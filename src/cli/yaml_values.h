// YAML as JSON, with the types that PyYAML gives its scalars. vLLM reads its config file with PyYAML, which
// follows YAML 1.1; yaml-cpp leaves every scalar as text.
#pragma once

#include <yaml-cpp/node/node.h>

#include <utility>
#include <vector>

#include "api/json.h"

namespace sluice::cli {

// Both throw UsageError.
api::json::value yaml_to_json(const YAML::Node& node);
// The keys and values of a map, with `<<` replaced by the entries that it merges. A later entry wins.
std::vector<std::pair<YAML::Node, YAML::Node>> yaml_entries(const YAML::Node& map);

}  // namespace sluice::cli
