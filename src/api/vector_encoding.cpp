#include "api/vector_encoding.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <boost/beast/core/detail/base64.hpp>
#include <cmath>
#include <cstdint>
#include <limits>

namespace sluice::api {
namespace {

struct FloatFormat {
  std::string_view name;
  int bytes;
  int mantissa_bits;
  uint32_t largest;  // the code of the largest finite number

  uint32_t encode(float value) const {
    if (bytes == sizeof value) return std::bit_cast<uint32_t>(value);
    value = std::isinf(value) ? std::copysign(std::numeric_limits<float>::max(), value) : value;
    const int sign_bit = 8 * bytes - 1;
    const int min_exponent = 2 - (1 << (sign_bit - mantissa_bits - 1));
    const int exponent = std::max(std::ilogb(value), min_exponent);
    // This includes the implicit bit, and a carry from rounding moves into the exponent.
    const auto mantissa =
        static_cast<uint32_t>(std::nearbyint(std::ldexp(std::abs(value), mantissa_bits - exponent)));
    const uint32_t code = (static_cast<uint32_t>(exponent - min_exponent) << mantissa_bits) + mantissa;
    return std::min(code, largest) | static_cast<uint32_t>(std::signbit(value)) << sign_bit;
  }
};

constexpr std::array<FloatFormat, 5> kFormats = {{{"float32", 4, 23, 0x7F7FFFFF},
                                                  {"float16", 2, 10, 0x7BFF},
                                                  {"bfloat16", 2, 7, 0x7F7F},
                                                  {"fp8_e4m3", 1, 3, 0x7E},
                                                  {"fp8_e5m2", 1, 2, 0x7B}}};

}  // namespace

std::string vector_bytes(std::span<const float> values, std::string_view dtype, bool big_endian) {
  const FloatFormat& format = *std::ranges::find(kFormats, dtype, &FloatFormat::name);
  std::string bytes;
  bytes.reserve(values.size() * format.bytes);
  for (const float value : values) {
    const uint32_t code = format.encode(value);
    for (int byte = 0; byte < format.bytes; ++byte)
      bytes += static_cast<char>(code >> 8 * (big_endian ? format.bytes - 1 - byte : byte));
  }
  return bytes;
}

std::string npy_file(std::span<const float> values, size_t rows, size_t columns) {
  // The magic string, version 1.0, and the length of a header that ends at byte 128.
  constexpr std::string_view kStart("\x93NUMPY\x01\x00\x76\x00", 10);
  const std::string header =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", rows, columns);
  return fmt::format("{}{:<117}\n{}", kStart, header, vector_bytes(values, "float32", false));
}

std::string to_base64(std::string_view bytes) {
  namespace codec = boost::beast::detail::base64;
  std::string text(codec::encoded_size(bytes.size()), '\0');
  text.resize(codec::encode(text.data(), bytes.data(), bytes.size()));
  return text;
}

}  // namespace sluice::api
