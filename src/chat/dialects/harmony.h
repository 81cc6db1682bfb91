// The markers of gpt-oss's Harmony format. A message is kStart, a header, kMessage, a body, and then kEnd,
// kCall or kReturn.
#pragma once

#include <string_view>

namespace sluice::chat::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::string_view kCall = "<|call|>";
inline constexpr std::string_view kReturn = "<|return|>";

// The generation prompt.
inline constexpr std::string_view kAssistant = "<|start|>assistant";
inline constexpr std::string_view kFunctions = "functions.";

}  // namespace sluice::chat::harmony
