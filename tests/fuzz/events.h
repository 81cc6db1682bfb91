// The invariants of every event stream.
#pragma once

#include <vector>

#include "fuzz/fuzz.h"
#include "sluice/event.h"
#include "text/utf8.h"

namespace sluice::fuzz {

inline void require_well_formed(const std::vector<Event>& events) {
  bool in_call = false;
  for (const Event& event : events) {
    const bool is_argument = std::holds_alternative<CallArguments>(event);
    require(in_call || !(is_argument || std::holds_alternative<CallEnd>(event)), "a call starts first");
    in_call = is_argument || std::holds_alternative<CallStart>(event);
    std::visit(
        [](const auto& delta) {
          if constexpr (requires { delta.text; })
            require(!delta.text.empty() && delta.text == text::to_valid_utf8(delta.text), "text is whole");
        },
        event);
  }
}

}  // namespace sluice::fuzz
