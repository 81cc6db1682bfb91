#include "cli/help.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cli/serve_flags.h"
#include "cli/values.h"

namespace sluice::cli {
namespace {

constexpr size_t kColumns = 80;

constexpr std::string_view kServeExamples = R"(
Examples:
  sluice serve Qwen/Qwen3-0.6B
  sluice serve ./model.gguf --max-model-len 32k --host 0.0.0.0 --api-key KEY
  sluice serve --config vllm.yaml --dry-run
  sluice serve --models models.yaml
)";

constexpr std::string_view kCommonFlags = R"(
Common flags:
  --max-model-len SIZE         The most tokens in a prompt and its reply.
  --quantization, -q TEXT      int8 or int4 quantizes at load.
  --gpu-memory-utilization X   The share of memory for weights and cache.
  --device TEXT                auto, cpu, or a name from `sluice devices`.
  --served-model-name TEXT...  The names that requests may use.
  --config TEXT                A YAML file of flags.
)";

std::string wrapped(std::string_view text, size_t indent) {
  std::string lines;
  std::string line;
  for (const std::string_view word : words(text)) {
    if (!line.empty() && line.size() + 1 + word.size() > kColumns) lines += std::exchange(line, {}) + "\n";
    line.append(line.empty() ? indent : 1, ' ').append(word);
  }
  return lines + line + "\n";
}

std::string entry(const Flag& flag) {
  const std::string_view kind = flag.support == FlagSupport::kIgnored   ? "No effect. "
                                : flag.support == FlagSupport::kRefused ? "Refused. "
                                                                        : "";
  const std::string fallback =
      flag.default_value.empty() ? "" : fmt::format(" Default: {}.", flag.default_value);
  return fmt::format("  {}\n{}", usage(flag),
                     wrapped(fmt::format("{}{}{}", kind, description(flag), fallback), 6));
}

std::string listing(const FlagSection& section) {
  std::string text = fmt::format("\n{}:\n", section.title);
  for (const Flag& flag : section.flags) text += entry(flag);
  return text;
}

// A group goes by any word of its title, and is listed by the first.
std::vector<std::string> group_names(const FlagSection& section) {
  std::string title = lower_case(section.title);
  std::erase(title, ',');
  const std::vector<std::string_view> names = words(title);
  return {names.begin(), names.end()};
}

// Flags that do not work share a row with those beside them that have the same reason.
std::string markdown_groups(const std::vector<Flag>& flags) {
  std::string text =
      flags.front().support == FlagSupport::kIgnored ? "| Why | Flags |\n" : "| What to do | Flags |\n";
  text += "| --- | --- |";
  std::string_view reason;
  for (const Flag& flag : flags) {
    text += flag.help == reason ? "," : fmt::format("{}\n| {} |", reason.empty() ? "" : " |", flag.help);
    reason = flag.help;
    text += fmt::format(" `{}`", flag.name());
    if (!flag.values.empty()) text += fmt::format(" (except {})", fmt::join(words(flag.values), ", "));
  }
  return text + " |\n";
}

}  // namespace

std::string usage(const Flag& flag) {
  constexpr std::array kPlaceholders = {"", " TEXT", " [TEXT]", " N", " SIZE", " X", " JSON", " TEXT..."};
  const std::string spellings = fmt::format("{}", fmt::join(words(flag.spellings), ", "));
  if (flag.type == FlagType::kText && !flag.values.empty() && flag.support == FlagSupport::kSupported) {
    return fmt::format("{} {{{}}}", spellings, fmt::join(words(flag.values), ","));
  }
  return spellings + kPlaceholders.at(static_cast<size_t>(flag.type));
}

std::string description(const Flag& flag) {
  return flag.target.empty() ? std::string(flag.help) : fmt::format("Sets `{}`.", flag.target);
}

std::string arguments_usage(const Command& command) {
  std::string positional(command.positional.substr(std::min<size_t>(2, command.positional.size())));
  for (char& letter : positional) letter = static_cast<char>(std::toupper(letter));
  return positional + (positional.empty() ? "[FLAGS]" : " [FLAGS]");
}

bool loads_a_model(const Command& command) { return find_flag(command, "--tensor-parallel-size") != nullptr; }

std::vector<FlagSection> working_sections(const Command& command, bool own_only) {
  const std::vector<FlagSection> shared =
      own_only && loads_a_model(command) ? serve_sections() : std::vector<FlagSection>();
  std::vector<FlagSection> sections = command.sections;
  std::erase_if(sections, [&](const FlagSection& section) {
    return section.flags.empty() || section.flags.front().support != FlagSupport::kSupported ||
           std::ranges::count(shared, section.title, &FlagSection::title) > 0;
  });
  return sections;
}

std::string help_text(const Command& command) {
  std::string text = fmt::format("Usage: sluice {} {}\n{}", command.name, arguments_usage(command),
                                 wrapped(command.summary, 0));
  if (command.name == "serve") text += kServeExamples;
  for (const FlagSection& section : working_sections(command, true)) text += listing(section);
  if (!loads_a_model(command)) return text;
  std::vector<std::string> groups;
  for (const FlagSection& section : working_sections(command)) groups.push_back(group_names(section).front());
  return text.append(kCommonFlags).append("\n") +
         wrapped(
             fmt::format(
                 "--help=GROUP lists the flags for {}. --help=WORD finds those with a word in their names. "
                 "--help=all lists every flag, also those of vLLM that are noted or refused.",
                 fmt::join(groups, ", ")),
             0);
}

std::string help_on(const Command& command, std::string_view topic) {
  std::string word = lower_case(topic);
  std::ranges::replace(word, '_', '-');
  std::string text;
  for (const FlagSection& section : working_sections(command)) {
    if (std::ranges::count(group_names(section), word) > 0) text += listing(section);
  }
  if (!text.empty()) return text.substr(1);
  for (const FlagSection& section : command.sections) {
    for (const Flag& flag : section.flags) {
      if (flag.spellings.find(word) != std::string_view::npos) text += entry(flag);
    }
  }
  if (!text.empty()) return text;
  throw UsageError(fmt::format("no group or flag is named {}\nSee `sluice {} --help`.", api::excerpt(topic),
                               command.name));
}

std::string help_markdown(const Command& command) {
  std::string text;
  for (const FlagSection& section : command.sections) {
    text += fmt::format("\n## {}\n\n", section.title);
    if (section.flags.front().support != FlagSupport::kSupported) {
      text += markdown_groups(section.flags);
      continue;
    }
    text += "| Flag | Default | Effect |\n| --- | --- | --- |\n";
    for (const Flag& flag : section.flags)
      text += fmt::format("| `{}` | {} | {} |\n", usage(flag), flag.default_value, description(flag));
  }
  return text;
}

}  // namespace sluice::cli
