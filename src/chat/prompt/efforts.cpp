#include "chat/prompt/efforts.h"

#include <algorithm>
#include <array>

#include "sluice/error.h"

namespace sluice::chat {
namespace {

constexpr auto kEfforts =
    std::to_array<std::string_view>({"none", "minimal", "low", "medium", "high", "xhigh", "max"});

// kEfforts.size() for any other word.
ptrdiff_t rank(std::string_view effort) { return std::ranges::find(kEfforts, effort) - kEfforts.begin(); }

// Nothing if the template raises an error.
std::optional<std::string> render_at(const Renderer& renderer, std::string_view effort) {
  try {
    return renderer.render({.messages = {{.content = "Hi"}}},
                           {{"reasoning_effort", effort}, {"enable_thinking", true}, {"thinking", true}});
  } catch (const RequestError&) {
    return std::nullopt;
  }
}

bool quotes(std::string_view source, std::string_view word) {
  const auto has = [&](char quote) {
    return source.find(quote + std::string(word) + quote) != std::string_view::npos;
  };
  return has('"') || has('\'');
}

}  // namespace

// A template either refuses an effort that it does not know, or treats it as its default. In the second case
// the default can be told from the unknown ones only by being named in the source.
Efforts::Efforts(const Renderer& renderer, std::string_view source) {
  if (source.find("reasoning_effort") == std::string_view::npos) return;
  const std::optional<std::string> unknown = render_at(renderer, "unknown");
  bool names_default = false;
  bool has_others = false;
  for (const std::string_view effort : kEfforts) {
    const std::optional<std::string> prompt = render_at(renderer, effort);
    const bool is_default = prompt == unknown;
    if (!prompt || (is_default && (effort == "none" || !quotes(source, effort)))) continue;
    (is_default ? names_default : has_others) = true;
    known_.push_back(effort);
  }
  if (unknown && !(names_default && has_others)) known_.clear();
}

// Of two that are as near, the higher. Only `none` itself becomes `none`.
std::string_view Efforts::nearest(std::string_view effort) const {
  if (rank(effort) == std::ssize(kEfforts)) return effort;
  std::string_view best = effort;
  ptrdiff_t best_distance = std::ssize(kEfforts);
  for (const std::string_view known : known_) {
    const ptrdiff_t distance = std::abs(rank(known) - rank(effort));
    if (distance > best_distance || (known == "none" && effort != "none")) continue;
    best = known;
    best_distance = distance;
  }
  return best;
}

Thinking Efforts::resolve(Thinking asked, const Options& flags) const {
  if (asked.effort.empty()) return asked;
  // Only Anthropic's `thinking: disabled` says both.
  const bool is_disabled = asked.enabled == false && asked.effort == "none";
  if (is_disabled && flags.disabled_thinking_effort == "low") asked = {true, "low", asked.token_budget};
  const auto mapped = flags.reasoning_effort_map.find(asked.effort);
  if (mapped != flags.reasoning_effort_map.end()) {
    if (mapped->second == "none" || asked.effort == "none") asked.enabled.reset();
    asked.effort = mapped->second;
  }
  if (!asked.enabled) asked.enabled = asked.effort != "none";
  const bool is_given =
      mapped != flags.reasoning_effort_map.end() || (is_disabled && flags.disabled_thinking_effort == "none");
  if (!is_given) asked.effort = std::string(nearest(asked.effort));
  return asked;
}

void check_effort_map(const Options& flags) {
  for (const auto& [effort, word] : flags.reasoning_effort_map) {
    if (rank(effort) < std::ssize(kEfforts)) continue;
    throw ConfigError("--reasoning-effort-map has the key \"" + effort +
                      "\", but the efforts are none, minimal, low, medium, high, xhigh and max");
  }
}

}  // namespace sluice::chat
