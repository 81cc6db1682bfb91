#include "chat/prompt/built_in_templates.h"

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

}  // namespace

void use_built_in_template(std::string_view name, Assets& assets) {
  if (name != "deepseek_v32" && name != "deepseek_v4") return;
  assets.chat_template = name == "deepseek_v32" ? kDeepSeekV32 : kDeepSeekV4;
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
