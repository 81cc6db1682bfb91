// `cvt`, as a few steps through a type that holds every value of the source.
#include <algorithm>
#include <limits>

#include "emulator/instructions/floats.h"

namespace sluice::emulator {
namespace {

template <typename Body>
auto with_any_integer(const Type& type, const Body& body) {
  if (type.bytes > 1) return with_integer(type, body);
  return type.kind == Type::kSigned ? body(int8_t{}) : body(uint8_t{});
}

template <typename From, typename To>
Operation cast() {
  return lanewise([](From a) { return static_cast<To>(a); });
}

// The register may be wider than the type, and is then extended as the type's sign says.
Slot result_slot(Decoder& decoder, const Type& to) {
  return decoder.destination(decoder.operand(0), to.is_wide(), to.kind == Type::kSigned);
}

Operation double_to_integer(const Type& to) {
  return with_any_integer(to, []<typename T>(T) {
    return lanewise([](double a) -> T {
      using Limits = std::numeric_limits<T>;
      if (std::isnan(a)) return sizeof(T) == 8 ? T(uint64_t{1} << 63) : 0;
      return a <= double(Limits::min()) ? Limits::min() : a >= double(Limits::max()) ? Limits::max() : T(a);
    });
  });
}

Operation integer_to_double(const Type& from) {
  return with_any_integer(from, []<typename T>(T) { return cast<T, double>(); });
}

void integer_to_integer(Decoder& decoder, const Type& to, const Type& from) {
  Slot value = decoder.source(1, from.is_wide());
  if (decoder.take("sat")) {
    if (to.is_wide()) decoder.refuse("is not emulated with .sat");
    decoder.compute(double_to_integer(to), {decoder.compute(integer_to_double(from), {value})},
                    result_slot(decoder, to));
    return;
  }
  const Operation extend = with_any_integer(
      from, [&]<typename T>(T) { return to.is_wide() ? cast<T, uint64_t>() : cast<T, uint32_t>(); });
  if (to.bytes >= 4) {
    decoder.compute(extend, {value}, result_slot(decoder, to));
    return;
  }
  if (from.bytes < to.bytes || from.is_wide()) value = decoder.compute(extend, {value});
  decoder.compute(with_any_integer(to, []<typename T>(T) { return cast<T, T>(); }), {value},
                  result_slot(decoder, to));
}

template <typename T>
Operation round_to_integral(std::string_view mode) {
  if (mode == "rni") return lanewise([](T a) { return std::nearbyint(a); });
  if (mode == "rzi") return lanewise([](T a) { return std::trunc(a); });
  if (mode == "rmi") return lanewise([](T a) { return std::floor(a); });
  return lanewise([](T a) { return std::ceil(a); });
}

// Rounds to nearest even, and saturates.
template <typename Format>
uint32_t narrow_to_8_bits(float value) {
  if (std::isnan(value)) return 0x7F;
  const float magnitude = std::min(std::abs(value), Format::kLargest);
  const int exponent = std::max(std::ilogb(magnitude), 1 - Format::kBias);
  // The leading 1, or a carry from rounding, adds to the exponent's field.
  const auto mantissa =
      static_cast<uint32_t>(std::nearbyint(std::ldexp(magnitude, Format::kMantissaBits - exponent)));
  return (std::signbit(value) ? 0x80 : 0) |
         (((exponent + Format::kBias - 1) << Format::kMantissaBits) + mantissa);
}

template <typename Body>
auto with_8_bit_format(const Type& type, const Body& body) {
  return type.name == "e4m3x2" ? body(E4m3{}) : body(E5m2{});
}

// Of a pair's two sources, the first goes to the upper half.
void convert_pair(Decoder& decoder, const Type& to, const Type& from) {
  const bool to_8_bits = to.bytes == 2;
  if (!decoder.take("rn") || (to_8_bits && !decoder.take("satfinite"))) decoder.refuse();
  if (from.name == "f32" && !to_8_bits) {
    decoder.apply(with_16_bit_format(to, []<typename Format>(Format) {
      return lanewise([](float a, float b) { return uint32_t{Format::narrow(a)} << 16 | Format::narrow(b); });
    }));
  } else if (from.name == "f32") {
    decoder.apply(with_8_bit_format(to, []<typename Format>(Format) {
      return lanewise(
          [](float a, float b) { return narrow_to_8_bits<Format>(a) << 8 | narrow_to_8_bits<Format>(b); });
    }));
  } else if (from.name == "f16x2" && to_8_bits) {
    decoder.apply(with_8_bit_format(to, []<typename Format>(Format) {
      return lanewise([](uint32_t a) {
        return narrow_to_8_bits<Format>(Half::widen(a >> 16)) << 8 | narrow_to_8_bits<Format>(Half::widen(a));
      });
    }));
  } else if (to.name == "f16x2" && from.name.ends_with("x2") && from.bytes == 2) {
    decoder.apply(with_8_bit_format(from, []<typename Format>(Format) {
      return lanewise([](uint16_t a) {
        return uint32_t{Half::narrow(Format::widen(a >> 8))} << 16 | Half::narrow(Format::widen(a));
      });
    }));
  } else {
    decoder.refuse();
  }
}

Operation narrow_to_16_bits(Decoder& decoder, const Type& to, std::string_view rounding) {
  // Half follows the host's rounding mode.
  if (to.name == "f16") return lanewise([](float a) { return Half::narrow(a); });
  if (rounding == "rm" || rounding == "rp") decoder.refuse();
  if (rounding == "rz")
    return lanewise([](float a) -> uint16_t { return std::isnan(a) ? kNan16 : to_bits(a) >> 16; });
  return lanewise([](float a) { return Bfloat::narrow(a); });
}

// At least one of the types is a float.
void convert_scalar(Decoder& decoder, const Type& to, const Type& from) {
  const std::string_view rounding = decoder.take_any({"rn", "rz", "rm", "rp"});
  const std::string_view integral = decoder.take_any({"rni", "rzi", "rmi", "rpi"});
  const bool flushes = decoder.take("ftz");
  Slot value = decoder.source(1, from.is_wide());
  if (flushes && from.name == "f32") value = flush_subnormals(decoder, from, value);

  std::vector<Operation> steps;
  bool is_double = from.name == "f64";
  if (from.is_integer() && to.name == "f32") {
    steps.push_back(with_any_integer(from, []<typename T>(T) { return cast<T, float>(); }));
  } else if (from.is_integer()) {
    steps.push_back(integer_to_double(from));
    is_double = true;
  } else if (is_16_bit_float(from)) {
    steps.push_back(with_16_bit_format(
        from, []<typename Format>(Format) { return lanewise([](uint16_t a) { return Format::widen(a); }); }));
  }
  if (!integral.empty()) {
    steps.push_back(is_double ? round_to_integral<double>(integral) : round_to_integral<float>(integral));
  }
  if (to.is_integer() || to.name == "f64") {
    if (!is_double) steps.push_back(cast<float, double>());
    if (to.is_integer()) steps.push_back(double_to_integer(to));
  } else if (is_16_bit_float(to)) {
    if (is_double) steps.push_back(lanewise([](double a) { return round_to_odd(a); }));
    steps.push_back(narrow_to_16_bits(decoder, to, rounding));
  } else if (is_double) {
    steps.push_back(cast<double, float>());
  }

  const Slot result = result_slot(decoder, to);
  if (steps.empty()) decoder.copy(value, result);
  begin_rounding(decoder, rounding);
  for (const Operation& step : steps) {
    value = decoder.compute(step, {value}, &step == &steps.back() ? result : kNoSlot);
  }
  end_rounding(decoder, rounding);
  if (flushes && to.name == "f32") flush_subnormals(decoder, to, result, result);
  if (decoder.take("sat") && !to.is_integer()) saturate(decoder, to, result);
}

}  // namespace

bool decode_conversion(Decoder& decoder) {
  if (decoder.opcode() != "cvt") return false;
  const Type to = decoder.take_type();
  const Type from = decoder.take_type();
  if (to.is_integer() && from.is_integer()) {
    integer_to_integer(decoder, to, from);
  } else if (to.name.ends_with("x2") || from.name.ends_with("x2")) {
    convert_pair(decoder, to, from);
  } else if (to.name == "tf32") {
    if (!decoder.take("rna")) decoder.refuse();
    decoder.apply(
        lanewise([](float a) { return std::isfinite(a) ? (to_bits(a) + 0x1000) & ~0x1FFFU : to_bits(a); }));
  } else {
    convert_scalar(decoder, to, from);
  }
  return true;
}

}  // namespace sluice::emulator
