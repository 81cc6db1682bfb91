#include "cli/flag.h"

#include <algorithm>
#include <numeric>

namespace sluice::cli {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t at = 1; at < row.size(); ++at) {
      const size_t replaced = diagonal + (letter == to[at - 1] ? 0 : 1);
      diagonal = row[at];
      row[at] = std::min({replaced, row[at] + 1, row[at - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string_view> words(std::string_view text, char separator) {
  std::vector<std::string_view> found;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(separator));
    if (!word.empty()) found.push_back(word);
    text.remove_prefix(std::min(text.size(), word.size() + 1));
  }
  return found;
}

FlagSection grouped_section(std::string_view title, FlagSupport support,
                            const std::vector<FlagGroup>& groups) {
  FlagSection result{title};
  for (const FlagGroup& group : groups) {
    for (const std::string_view entry : words(group.entries, ',')) {
      const size_t mark = std::min(entry.find_first_of("=?*"), entry.size());
      const FlagType type = mark == entry.size() ? FlagType::kSwitch
                            : entry[mark] == '=' ? FlagType::kText
                            : entry[mark] == '?' ? FlagType::kOptionalText
                                                 : FlagType::kList;
      result.flags.push_back({entry.substr(0, mark), type, "", group.reason,
                              entry.substr(std::min(mark + 1, entry.size())), support});
    }
  }
  return result;
}

const Flag* find_flag(const Command& command, std::string_view spelling) {
  for (const FlagSection& section : command.sections) {
    for (const Flag& flag : section.flags) {
      if (flag.spellings.find(spelling) == std::string_view::npos) continue;
      const std::vector<std::string_view> spellings = words(flag.spellings);
      if (std::ranges::find(spellings, spelling) != spellings.end()) return &flag;
    }
  }
  return nullptr;
}

std::vector<std::string_view> complete_flag(const Command& command, std::string_view prefix) {
  std::vector<std::string_view> found;
  if (!prefix.starts_with("--") || prefix.size() == 2) return found;
  for (const FlagSection& section : command.sections) {
    for (const Flag& flag : section.flags) {
      const std::vector<std::string_view> spellings = words(flag.spellings);
      const auto match =
          std::ranges::find_if(spellings, [&](std::string_view name) { return name.starts_with(prefix); });
      if (match != spellings.end()) found.push_back(*match);
    }
  }
  return found;
}

std::string_view nearest(std::string_view typed, const std::vector<std::string_view>& candidates) {
  std::string_view best;
  size_t best_distance = std::max<size_t>(typed.size() / 3, 2) + 1;
  for (const std::string_view candidate : candidates) {
    const size_t distance =
        std::min(edit_distance(typed, candidate), candidate.starts_with(typed) ? 2 : SIZE_MAX);
    if (distance >= best_distance) continue;
    best = candidate;
    best_distance = distance;
  }
  return best;
}

}  // namespace sluice::cli
