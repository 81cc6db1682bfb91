// What the `sluice bench` commands share: the flags of their data sets, and their result files.
#pragma once

#include <filesystem>

#include "cli/settings.h"
#include "client/datasets.h"

namespace sluice::cli {

// `num_prompts` and `input_len` are the command's defaults.
FlagSection dataset_flags(std::string_view num_prompts);
client::DatasetOptions dataset_options(const Settings& settings, int input_len);

// Does nothing for an empty path.
void write_result(const std::filesystem::path& file, const json::object& result, bool append = false);

}  // namespace sluice::cli
