#include "text/gemma4_loops.h"

#include <string_view>

namespace sluice::text {
namespace {

struct SearchLoop {
  std::string_view header;
  std::string_view guard;  // the first tag of the body, which skips the iteration once `flag` is set
  std::string_view flag;
};

constexpr SearchLoop kSearchLoops[] = {
    {"{%- for k in range(loop.index0 + 1, loop_messages | length) -%}", "{%- if ns_tool_scan.stopped -%}",
     "ns_tool_scan.stopped"},
    {"{%- for j in range(loop.index0 + 1, loop_messages | length) -%}", "{%- if not next_nt.found -%}",
     "next_nt.found"},
    // Only in the template's revision of April 2026.
    {"{%- for j in range(loop.index0 - 1, -1, -1) -%}", "{%- if not prev_nt.found -%}", "prev_nt.found"},
};

}  // namespace

std::string add_gemma4_loop_breaks(std::string source) {
  for (const auto& [header, guard, flag] : kSearchLoops) {
    const size_t start = source.find(header);
    if (start == std::string::npos) continue;
    const size_t body = source.find_first_not_of(" \n", start + header.size());
    if (body == std::string::npos || source.compare(body, guard.size(), guard) != 0) continue;
    source.insert(body, "{%- if " + std::string(flag) + " -%}{%- break -%}{%- endif -%}");
  }
  return source;
}

}  // namespace sluice::text
