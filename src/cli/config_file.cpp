#include "cli/config_file.h"

#include <fmt/core.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "cli/serve_flags.h"
#include "cli/yaml_values.h"

namespace sluice::cli {
namespace {

// What would be typed on the command line. A scalar that is not `typed` stays as it was written, so that a
// model named 1.10 keeps its name.
std::string as_text(const YAML::Node& node, bool typed = false) {
  if (node.IsScalar() && !typed) return node.Scalar();
  const json::value value = yaml_to_json(node);
  return value.is_string() ? node.Scalar() : api::to_json(value);
}

// yaml-cpp does not take a lone carriage return for the end of a line.
std::string with_newlines(std::string text) {
  for (size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at + 1)) {
    if (text[at + 1] != '\n') text[at] = '\n';
  }
  return text;
}

// What pasting from a web page leaves behind.
std::string likely_cause(std::string_view text, const std::string& message) {
  if (text.starts_with("```")) return "it starts with a Markdown fence; remove the lines with ```";
  if (text.find("\xC2\xA0") != std::string_view::npos)
    return message + "; the file holds a no-break space (U+00A0), so retype its spaces";
  if (text.find("\n\t") != std::string_view::npos)
    return message + "; the file is indented with tabs, so use spaces";
  return message;
}

}  // namespace

void read_config_entry(const std::string& spelling, const YAML::Node& node, Settings& settings) {
  const Flag& flag = settings.flag(spelling);
  if (flag.name() == "--config") throw UsageError("a config file cannot name another");
  if (node.IsNull() || (node.IsSequence() && node.size() == 0)) return;
  std::vector<std::string> values;
  if (node.IsSequence() && (flag.type == FlagType::kList || flag.support == FlagSupport::kSupported)) {
    for (const auto& item : node) values.push_back(as_text(item));
  } else {
    const bool is_number =
        flag.type == FlagType::kInteger || flag.type == FlagType::kSize || flag.type == FlagType::kNumber;
    const bool sets_a_key =
        spelling.find('.') != std::string::npos || flag.target.find('.') != std::string::npos;
    values.push_back(as_text(node, is_number || sets_a_key));
  }
  settings.set(spelling, values);
}

std::string flag_spelling(const std::string& key) { return key.starts_with("--") ? key : "--" + key; }

UsageError fault_at(const std::string& path, const YAML::Mark& mark, std::string_view what) {
  return UsageError(fmt::format("{}, line {}: {}", path, mark.line + 1, what));
}

YAML::Node load_yaml_map(std::string_view flag, const std::string& path, std::string_view form) {
  const std::optional<std::string> text = checkpoint::read_text(path);
  if (!text) throw UsageError(fmt::format("{} names {}, which does not exist", flag, path));
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(with_newlines(*text));
  } catch (const YAML::Exception& error) {
    throw fault_at(path, error.mark, "this is not valid YAML: " + likely_cause(*text, error.msg));
  }
  const auto is_empty = [](const YAML::Node& document) { return document.IsNull(); };
  const auto first = std::ranges::find_if_not(documents, is_empty);
  if (first == documents.end()) return {};
  if (!first->IsMap())
    throw fault_at(path, first->Mark(), fmt::format("expected lines of the form {}", form));
  if (const auto second = std::find_if_not(first + 1, documents.end(), is_empty); second != documents.end())
    throw fault_at(path, second->Mark(), "a second YAML document starts here; remove the `---` before it");
  return *first;
}

void read_config_file(const std::string& path, Settings& settings) {
  const YAML::Node root = load_yaml_map("--config", path, "`flag: value`");
  if (!root.IsMap()) return;
  for (const auto& entry : yaml_entries(root)) {
    try {
      read_config_entry(flag_spelling(entry.first.Scalar()), entry.second, settings);
    } catch (const UsageError& error) {
      throw fault_at(path, entry.first.Mark(), error.what());
    }
  }
}

}  // namespace sluice::cli
