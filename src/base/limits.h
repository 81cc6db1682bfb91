// Limits on the size of one request. docs/reliability.md lists these.
#pragma once

#include <cstddef>

namespace sluice::limits {

inline constexpr size_t kJsonDepth = 128;
inline constexpr size_t kMessages = 20000;
inline constexpr size_t kImages = 512;
inline constexpr size_t kTools = 2048;
inline constexpr int kChoices = 1024;  // prompts times n
inline constexpr size_t kPooledInputs = 4096;
inline constexpr size_t kStops = 256;
inline constexpr size_t kStopBytes = 1024;
inline constexpr size_t kTokenList = 4096;  // stop_token_ids, logit_bias and choices of structured output
inline constexpr size_t kLogprobTokens = 256;
inline constexpr int kBeamWidth = 128;
inline constexpr size_t kFormatBytes = size_t{1} << 20;
inline constexpr size_t kLogprobBytes = size_t{1} << 30;  // in a reply that is not streamed
inline constexpr int kRepetitionPattern = 8192;
// The salt is copied for every sequence and the namespace for every tool, so their sizes multiply.
inline constexpr size_t kSaltBytes = 1024;
inline constexpr size_t kNamespaceBytes = 256;
inline constexpr int kSamplingMaskTopK = 4096;
inline constexpr size_t kSamplingMaskTokens = size_t{16} << 20;  // in a reply that is not streamed
inline constexpr size_t kPromptLogprobIds = size_t{4} << 20;     // with padding
inline constexpr size_t kTemplateBytes = size_t{256} << 10;

}  // namespace sluice::limits
