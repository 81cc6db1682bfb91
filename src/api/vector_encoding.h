// Embeddings as bytes, in the number formats that vLLM's `embed_dtype` names.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace sluice::api {

// `dtype` is float32, float16, bfloat16, fp8_e4m3 or fp8_e5m2. The narrow ones round to nearest even, and
// saturate.
std::string vector_bytes(std::span<const float> values, std::string_view dtype, bool big_endian);

// A matrix of float32 in NumPy's .npy format.
std::string npy_file(std::span<const float> values, size_t rows, size_t columns);

std::string to_base64(std::string_view bytes);

}  // namespace sluice::api
