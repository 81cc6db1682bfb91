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

void read_entry(const std::string& spelling, const YAML::Node& node, Settings& settings) {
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
  return message;
}

}  // namespace

void read_config_file(const std::string& path, Settings& settings) {
  const std::optional<std::string> text = checkpoint::read_text(path);
  if (!text) throw UsageError(fmt::format("--config names {}, which does not exist", path));
  const auto fault = [&](const YAML::Mark& mark, std::string_view what) {
    return UsageError(fmt::format("{}, line {}: {}", path, mark.line + 1, what));
  };
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(with_newlines(*text));
  } catch (const YAML::Exception& error) {
    throw fault(error.mark, "this is not valid YAML: " + likely_cause(*text, error.msg));
  }
  const auto is_empty = [](const YAML::Node& document) { return document.IsNull(); };
  const auto first = std::ranges::find_if_not(documents, is_empty);
  if (first == documents.end()) return;
  const YAML::Node& root = *first;
  if (!root.IsMap()) throw fault(root.Mark(), "expected lines of the form `flag: value`");
  if (const auto second = std::find_if_not(first + 1, documents.end(), is_empty); second != documents.end())
    throw fault(second->Mark(), "a second YAML document starts here; remove the `---` before it");
  for (const auto& entry : yaml_entries(root)) {
    const std::string& key = entry.first.Scalar();
    try {
      read_entry(key.starts_with("--") ? key : "--" + key, entry.second, settings);
    } catch (const UsageError& error) {
      throw fault(entry.first.Mark(), error.what());
    }
  }
}

}  // namespace sluice::cli
