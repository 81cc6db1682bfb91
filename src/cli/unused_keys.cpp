#include "cli/unused_keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/log.h"

namespace sluice::cli {

void note_unused_keys(const api::Field& object, std::initializer_list<std::string_view> known) {
  if (!object) return;
  std::vector<std::string_view> unused;
  for (const auto& entry : object.value().as_object()) {
    const std::string_view key = entry.key();
    if (std::ranges::count(known, key) == 0) unused.push_back(key);
  }
  if (!unused.empty()) log::info(fmt::format("{}: {}: no effect.", object.path(), fmt::join(unused, ", ")));
}

}  // namespace sluice::cli
