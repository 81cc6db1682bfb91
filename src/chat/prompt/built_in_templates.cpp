#include "chat/prompt/built_in_templates.h"

#include "text/segment_break.h"

namespace sluice::chat {
namespace {

constexpr std::string_view kDeepSeekV32 =
#include "deepseek_v32.inc"
    ;
constexpr std::string_view kDeepSeekV4 =
#include "deepseek_v4.inc"
    ;
constexpr std::string_view kMistral =
#include "mistral.inc"
    ;
constexpr std::string_view kQwen4 =
#include "qwen4.inc"
    ;

}  // namespace

void use_built_in_template(std::string_view name, Assets& assets) {
  if (name == "deepseek_v32" || name == "deepseek_v4") {
    assets.chat_template = name == "deepseek_v32" ? kDeepSeekV32 : kDeepSeekV4;
  } else if (name == "qwen4" || name == "qwen4_moe") {
    assets.chat_template = "{%- set segment_break = '" + std::string(text::kSegmentBreak) + "' -%}";
    assets.chat_template += kQwen4;
  } else {
    return;
  }
  assets.tool_template.clear();
  assets.sorts_tool_results = true;
}

void use_mistral_template(int version, Assets& assets) {
  // The call format is detected by whether the template has this marker.
  const std::string marker = version >= 11 ? "[ARGS]" : "";
  assets.chat_template =
      "{%- set version = " + std::to_string(version) + " %}{%- set args_marker = '" + marker + "' %}";
  assets.chat_template += kMistral;
  assets.sorts_tool_results = version >= 11;
}

}  // namespace sluice::chat
