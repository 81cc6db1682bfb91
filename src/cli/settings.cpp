#include "cli/settings.h"

#include <fmt/format.h>

#include <algorithm>

#include "cli/serve_flags.h"
#include "cli/values.h"

namespace sluice::cli {
namespace {

bool looks_like_flag(std::string_view argument) {
  const size_t letter = argument.starts_with("--") ? 2 : 1;
  return argument.starts_with('-') && argument.size() > letter &&
         std::isalpha(static_cast<unsigned char>(argument[letter])) != 0;
}

bool is_no_op(const Flag& flag, const json::value& value) {
  if (!value.is_string()) return value == false || value == json::array();
  const std::string text = lower_case(value.get_string());
  const std::vector<std::string_view> harmless = words(flag.values);
  return text.empty() || text == "none" || text == "{}" ||
         std::ranges::find(harmless, text) != harmless.end();
}

// As in argparse, a flag may be cut to a prefix that no other has. Empty if no flag has it. A prefix that is
// unique in vLLM means what it does there, whatever flags sluice adds.
std::string unabbreviated(const Command& command, const std::string& prefix) {
  std::vector<std::string_view> found = complete_flag(command, prefix);
  std::vector<std::string> names(found.begin(), found.end());
  if (prefix.starts_with("--no-")) {
    for (const std::string_view name : complete_flag(command, "--" + prefix.substr(5))) {
      if (find_flag(command, name)->type != FlagType::kSwitch) continue;
      found.push_back(name);
      names.push_back(fmt::format("--no-{}", name.substr(2)));
    }
  }
  if (names.size() <= 1) return names.empty() ? "" : names[0];
  if (std::ranges::count_if(found, is_vllm_flag) == 1)
    return names[std::ranges::find_if(found, is_vllm_flag) - found.begin()];
  // vLLM adds flags such as --quantization-config beside older ones, whose prefixes were unique until then.
  std::ranges::sort(names);
  if (names.back().starts_with(names.front())) return names.front();
  constexpr size_t kMaxShown = 6;
  const bool is_cut = names.size() > kMaxShown;
  if (is_cut) names.resize(kMaxShown);
  throw UsageError(fmt::format("{} is ambiguous\nIt could be {}{}", prefix, fmt::join(names, ", "),
                               is_cut ? ", ..." : "."));
}

}  // namespace

Settings::Spelling Settings::resolve(std::string_view spelling) const {
  const std::string_view typed = spelling.substr(0, spelling.find('.'));
  std::string name = lower_case(typed);
  std::ranges::replace(name, '_', '-');
  Spelling found{find_flag(command_, name), false, std::string(spelling.substr(typed.size()))};
  if (found.flag == nullptr && name.starts_with("--no-")) {
    const Flag* negated = find_flag(command_, "--" + name.substr(5));
    if (negated != nullptr && negated->type == FlagType::kSwitch) found = {negated, true};
  }
  if (found.flag != nullptr) return found;
  if (const std::string whole = unabbreviated(command_, name); !whole.empty())
    return resolve(whole + std::string(spelling.substr(typed.size())));

  std::vector<std::string_view> names;
  for (const FlagSection& section : command_.sections) {
    for (const Flag& flag : section.flags) names.push_back(flag.name());
  }
  const std::string_view near = nearest(name.starts_with("--") ? name : "-" + name, names);
  throw UsageError(fmt::format("unknown flag {}\n{}", typed,
                               near.empty() ? fmt::format("See `sluice {} --help`.", command_.name)
                                            : fmt::format("Did you mean {}?", near)));
}

void Settings::set(std::string_view spelling, std::span<const std::string> values) {
  const auto [flag, negated, keys] = resolve(spelling);
  if (!flag->target.empty()) {
    if (flag->type == FlagType::kSwitch) {
      set(flag->target, (read_value(*flag, values) == true) != negated ? "true" : "false");
    } else if (!values.empty()) {
      set(std::string(flag->target) + keys, values);
    }
    return;
  }
  if (keys.empty() || flag->support != FlagSupport::kSupported) {
    json::value value = read_value(*flag, values);
    given_[flag->name()] = negated ? json::value(value == false) : std::move(value);
    return;
  }
  if (flag->type != FlagType::kJson)
    throw UsageError(fmt::format("{} is not JSON, so it has no key {}", flag->name(), keys));
  if (values.size() != 1) throw UsageError(fmt::format("{} needs one value", spelling));
  json::value* place = &given_[flag->name()];
  for (const std::string_view key : words(keys, '.')) {
    place = &(place->is_object() ? place->get_object() : place->emplace_object())[key];
  }
  *place = read_loose_json(values[0]);
}

void Settings::read_arguments(std::span<const std::string> arguments) {
  if (const auto end = std::ranges::find(arguments, "--"); command_.takes_rest && end != arguments.end()) {
    rest_.assign(end + 1, arguments.end());
    arguments = {arguments.begin(), end};
  }
  bool has_positional = false;
  for (size_t at = 0; at < arguments.size();) {
    std::string argument = arguments[at++];
    if (!looks_like_flag(argument)) {
      if (command_.positional.empty() || std::exchange(has_positional, true)) {
        throw UsageError(fmt::format("unexpected argument {}\nSee `sluice {} --help`.",
                                     api::excerpt(argument), command_.name));
      }
      set(command_.positional, argument);
      continue;
    }
    if (argument.size() == 3 && argument.starts_with("-O")) argument.insert(2, "=");
    if (const size_t equals = argument.find('='); equals != std::string::npos) {
      set(std::string_view(argument).substr(0, equals), argument.substr(equals + 1));
      continue;
    }
    const FlagType type = flag(argument).type;
    const size_t most = type == FlagType::kSwitch ? 0 : type == FlagType::kList ? arguments.size() : 1;
    size_t count = 0;
    while (count < most && at + count < arguments.size() && !looks_like_flag(arguments[at + count])) ++count;
    set(argument, arguments.subspan(at, count));
    at += count;
  }
}

void Settings::overlay(const Settings& other) {
  for (const auto& [name, value] : other.given_) given_[name] = value;
}

json::value Settings::value(std::string_view name) const {
  if (const auto found = given_.find(name); found != given_.end()) return found->second;
  const Flag* flag = find_flag(command_, name);
  if (flag == nullptr) throw std::logic_error(fmt::format("{} is not in the table of flags", name));
  const std::string fallback(flag->default_value);
  if (!fallback.empty()) return read_value(*flag, {&fallback, 1});
  return flag->type == FlagType::kSwitch ? json::value(false) : json::value();
}

std::string Settings::text(std::string_view name) const {
  const json::value found = value(name);
  if (found.is_object()) return api::to_json(found);
  return found.is_string() ? std::string(found.get_string()) : "";
}

int64_t Settings::size(std::string_view name) const {
  const json::value found = value(name);
  return found.is_null() ? 0 : found.as_int64();
}

double Settings::number(std::string_view name) const {
  const json::value found = value(name);
  return found.is_null() ? 0 : found.as_double();
}

std::vector<std::string> Settings::list(std::string_view name) const {
  std::vector<std::string> texts;
  if (const json::value found = value(name); found.is_array()) {
    for (const json::value& item : found.get_array()) texts.emplace_back(item.as_string());
  }
  return texts;
}

std::vector<std::string> Settings::notes() const {
  std::map<std::string_view, std::vector<std::string_view>> by_reason;
  for (const auto& [name, value] : given_) {
    const Flag& flag = *find_flag(command_, name);
    if (flag.support == FlagSupport::kRefused && !is_no_op(flag, value)) {
      throw UsageError(
          fmt::format("{}{} is not supported. {}", name,
                      value.is_string() && !flag.values.empty() ? " " + api::excerpt(value.get_string()) : "",
                      flag.help));
    }
    if (flag.support != FlagSupport::kSupported)
      by_reason[flag.support == FlagSupport::kIgnored ? flag.help : "It is so already."].push_back(name);
  }
  std::vector<std::string> lines;
  lines.reserve(by_reason.size());
  for (const auto& [reason, names] : by_reason)
    lines.push_back(fmt::format("{}: no effect. {}", fmt::join(names, ", "), reason));
  return lines;
}

json::object Settings::to_json(bool given_only) const {
  json::object values;
  for (const FlagSection& section : command_.sections) {
    for (const Flag& flag : section.flags) {
      const std::string_view name = flag.name();
      if (flag.support != FlagSupport::kSupported || !flag.target.empty() || (given_only && !given(name)))
        continue;
      std::string key(name.substr(2));
      std::ranges::replace(key, '-', '_');
      const bool is_secret = name == "--api-key" || name == "--hf-token" || name == "--tool-server-headers";
      // A URL with a password is refused, but only after the settings have been logged.
      const bool has_password = name == "--kv-transfer-config" && text(name).find('@') != std::string::npos;
      values[key] = given(name) && (is_secret || has_password) ? "(hidden)" : value(name);
    }
  }
  return values;
}

}  // namespace sluice::cli
