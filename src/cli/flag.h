// A command's flags, as rows of a table. vLLM's grammar (dashes or underscores, --no- forms, dotted keys into
// JSON values, lists without commas) is beyond the usual libraries, so the table is read by settings.cpp.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sluice/error.h"

namespace sluice::cli {

enum class FlagType { kSwitch, kText, kOptionalText, kInteger, kSize, kNumber, kJson, kList };

enum class FlagSupport {
  kSupported,
  kIgnored,  // it cannot change results here, and start-up says so
  kRefused,  // it would change results or security, so start-up stops
};

struct Flag {
  std::string_view spellings;  // separated by spaces, the main one first: "--quantization -q"
  FlagType type = FlagType::kText;
  std::string_view default_value;  // as it would be typed; empty for none
  std::string_view help;           // or why it is ignored, or what to do about its refusal
  // Separated by spaces. Text: the choices. Numbers: the lowest and the highest. Refused: values that turn
  // the feature off, and so are only ignored.
  std::string_view values;
  FlagSupport support = FlagSupport::kSupported;
  std::string_view target;  // another flag, perhaps with a dotted key, that this one sets

  std::string_view name() const { return spellings.substr(0, spellings.find(' ')); }
};

struct FlagSection {
  std::string_view title;
  std::vector<Flag> flags;
};

// Flags with one reason. Each entry is its spellings, and then what it takes: nothing for a switch, "=" for a
// value, "?" for an optional one, or "*" for a list. Values after the "=" of a refused flag are no-ops.
struct FlagGroup {
  std::string_view reason;
  std::string_view entries;  // separated by commas
};

FlagSection grouped_section(std::string_view title, FlagSupport support,
                            const std::vector<FlagGroup>& groups);

struct Command {
  std::string_view name;
  std::string_view summary;
  std::string_view positional;  // the flag that a bare argument sets; empty for none
  std::vector<FlagSection> sections;
  bool takes_rest = false;  // the arguments after "--"
};

// A fault in the command line or the config file.
class UsageError : public ConfigError {
 public:
  using ConfigError::ConfigError;
};

std::vector<std::string_view> words(std::string_view text, char separator = ' ');

// `spelling` is in lower case, with dashes.
const Flag* find_flag(const Command& command, std::string_view spelling);
// The long spellings that start with `prefix`, one for each flag.
std::vector<std::string_view> complete_flag(const Command& command, std::string_view prefix);
// The candidate that `typed` is probably a typo of; empty if none is near.
std::string_view nearest(std::string_view typed, const std::vector<std::string_view>& candidates);

}  // namespace sluice::cli
