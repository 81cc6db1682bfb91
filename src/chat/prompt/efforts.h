// Reasoning efforts: which of them a chat template takes, and what a request's effort becomes.
#pragma once

#include <string_view>
#include <vector>

#include "chat/processor.h"
#include "chat/prompt/renderer.h"

namespace sluice::chat {

class Efforts {
 public:
  // Renders a probe conversation at each effort. `source` is the template's text.
  Efforts(const Renderer& renderer, std::string_view source);

  // Applies the flags, and then takes the nearest effort that the template knows. Whenever the result has an
  // effort, it also says whether thinking is enabled.
  Thinking resolve(Thinking asked, const Options& flags) const;
  // Empty if the template is given any effort as it comes.
  const std::vector<std::string_view>& known() const { return known_; }

 private:
  std::string_view nearest(std::string_view effort) const;

  std::vector<std::string_view> known_;  // ascending
};

// Throws ConfigError if --reasoning-effort-map has a key that is no effort.
void check_effort_map(const Options& flags);

}  // namespace sluice::chat
