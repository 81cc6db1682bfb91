// The file of `sluice serve --models`: each served name, with its own model and flags.
#pragma once

#include <string>
#include <vector>

#include "cli/serve_flags.h"

namespace sluice::cli {

struct ModelEntry {
  std::string name;
  bool pinned = false;
  Resolved resolved;  // its notes are those that the server's own settings do not have
};

// In the file's order. An entry's flags are laid over the command line's. Throws UsageError, naming the file
// and the line.
std::vector<ModelEntry> read_models_file(const Command& command, const Settings& command_line,
                                         const Resolved& server);

}  // namespace sluice::cli
