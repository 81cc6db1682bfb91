// A command's help, made from its table of flags.
#pragma once

#include <string>
#include <string_view>

#include "cli/flag.h"

namespace sluice::cli {

// "--quantization, -q TEXT"
std::string usage(const Flag& flag);
std::string description(const Flag& flag);
// "MODEL [FLAGS]"
std::string arguments_usage(const Command& command);
// Whether it takes all the flags of `serve`.
bool loads_a_model(const Command& command);
// The sections whose flags work. With `own_only`, those that `serve` does not have.
std::vector<FlagSection> working_sections(const Command& command, bool own_only = false);

// For --help. Where the command loads a model, it names the groups of flags in place of listing them.
std::string help_text(const Command& command);
// For --help=TOPIC: a group of flags, or those whose names hold the word. Throws UsageError if there are
// none.
std::string help_on(const Command& command, std::string_view topic);
std::string help_markdown(const Command& command);

}  // namespace sluice::cli
