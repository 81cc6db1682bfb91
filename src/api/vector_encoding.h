// Embeddings as bytes, in the number formats that vLLM's `embed_dtype` names.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace sluice::api {

// `dtype` is float32, float16, bfloat16, fp8_e4m3 or fp8_e5m2. Rounds to nearest even, and saturates.
std::string vector_bytes(std::span<const float> values, std::string_view dtype, bool big_endian);

std::string to_base64(std::string_view bytes);

}  // namespace sluice::api
