// Arithmetic on floats, and comparisons. An `.approx` instruction gives the host's nearly exact result.
#include "emulator/instructions/floats.h"

#include <cfenv>
#include <optional>

namespace sluice::emulator {
namespace {

using Choice = std::optional<Operation>;

void run_set_rounding(Warp& /*warp*/, const Op& op, Mask /*active*/) {
  std::fesetround(static_cast<int>(op.immediate));
}

bool is_directed(std::string_view mode) { return mode == "rz" || mode == "rm" || mode == "rp"; }

// A NaN loses to a number, and -0 is less than +0.
template <typename T>
T minimum(T a, T b) {
  return a == b ? from_bits<T>(to_bits(a) | to_bits(b)) : a < b || std::isnan(b) ? a : b;
}

template <typename T>
T maximum(T a, T b) {
  return -minimum(-a, -b);
}

template <typename T>
Choice arithmetic(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (opcode == "add") return lanewise([](T a, T b) { return a + b; });
  if (opcode == "sub") return lanewise([](T a, T b) { return a - b; });
  if (opcode == "mul") return lanewise([](T a, T b) { return a * b; });
  if (opcode == "fma" || opcode == "mad") return lanewise([](T a, T b, T c) { return std::fma(a, b, c); });
  if (opcode == "neg") return lanewise([](T a) { return -a; });
  if (opcode == "abs") return lanewise([](T a) { return std::abs(a); });
  if (opcode == "min") return lanewise([](T a, T b) { return minimum(a, b); });
  if (opcode == "max") return lanewise([](T a, T b) { return maximum(a, b); });
  if (opcode == "copysign") return lanewise([](T sign, T a) { return std::copysign(a, sign); });
  if (opcode == "testp" && decoder.take("finite")) return lanewise([](T a) { return std::isfinite(a); });
  if (opcode == "testp" && decoder.take("infinite")) return lanewise([](T a) { return std::isinf(a); });
  if (opcode == "testp" && decoder.take("notanumber")) return lanewise([](T a) { return std::isnan(a); });

  const bool approximate = decoder.take_any({"approx", "full"}) == "approx";
  if (opcode == "div" && approximate) {
    // It multiplies by the reciprocal, which is flushed to zero for the largest divisors.
    return lanewise([](T a, T b) { return a * (std::abs(b) > T(0x1p126) ? std::copysign(T{0}, b) : 1 / b); });
  }
  if (opcode == "div") return lanewise([](T a, T b) { return a / b; });
  if (opcode == "rcp") return lanewise([](T a) { return 1 / a; });
  if (opcode == "sqrt") return lanewise([](T a) { return std::sqrt(a); });
  if (opcode == "rsqrt") return lanewise([](T a) { return 1 / std::sqrt(a); });
  if constexpr (sizeof(T) == 4) {
    if (opcode == "ex2") return lanewise([](T a) { return std::exp2(a); });
    if (opcode == "lg2") return lanewise([](T a) { return std::log2(a); });
    if (opcode == "sin") return lanewise([](T a) { return std::sin(a); });
    if (opcode == "cos") return lanewise([](T a) { return std::cos(a); });
    if (opcode == "tanh") return lanewise([](T a) { return std::tanh(a); });
  }
  return std::nullopt;
}

// Applies F to both halves of each register. A lone f16 or bf16 is a pair whose upper half is ignored.
template <typename Format, typename... Sources, typename F>
Operation pairwise(F /*function*/) {
  return lanewise([](Sources... sources) {
    return Format::narrow(F{}(Format::widen(sources)...)) |
           uint32_t{Format::narrow(F{}(Format::widen(sources >> 16)...))} << 16;
  });
}

// A float has more than twice the precision of these formats, so one operation may round twice without harm.
template <typename Format>
Choice packed_arithmetic(Decoder& decoder) {
  using R = uint32_t;
  const std::string_view opcode = decoder.opcode();
  if (opcode == "add") return pairwise<Format, R, R>([](float a, float b) { return a + b; });
  if (opcode == "sub") return pairwise<Format, R, R>([](float a, float b) { return a - b; });
  if (opcode == "mul") return pairwise<Format, R, R>([](float a, float b) { return a * b; });
  if (opcode == "fma") {
    return pairwise<Format, R, R, R>([](double a, double b, double c) { return round_to_odd(a * b + c); });
  }
  if (opcode == "min") return pairwise<Format, R, R>([](float a, float b) { return minimum(a, b); });
  if (opcode == "max") return pairwise<Format, R, R>([](float a, float b) { return maximum(a, b); });
  if (opcode == "neg") return lanewise([](R a) { return a ^ 0x80008000; });
  if (opcode == "abs") return lanewise([](R a) { return a & 0x7FFF7FFF; });
  if (!decoder.take("approx")) return std::nullopt;
  if (opcode == "ex2") return pairwise<Format, R>([](float a) { return std::exp2(a); });
  if (opcode == "tanh") return pairwise<Format, R>([](float a) { return std::tanh(a); });
  return std::nullopt;
}

// A comparison is the set of outcomes for which it holds.
enum Outcome : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

uint32_t take_comparison(Decoder& decoder) {
  constexpr std::pair<std::string_view, uint32_t> kComparisons[] = {
      {"eq", kEqual},
      {"ne", kLess | kGreater},
      {"lt", kLess},
      {"le", kLess | kEqual},
      {"gt", kGreater},
      {"ge", kGreater | kEqual},
      {"lo", kLess},
      {"ls", kLess | kEqual},
      {"hi", kGreater},
      {"hs", kGreater | kEqual},
      {"equ", kEqual | kUnordered},
      {"neu", kLess | kGreater | kUnordered},
      {"ltu", kLess | kUnordered},
      {"leu", kLess | kEqual | kUnordered},
      {"gtu", kGreater | kUnordered},
      {"geu", kGreater | kEqual | kUnordered},
      {"num", kLess | kEqual | kGreater},
      {"nan", kUnordered},
  };
  for (const auto& [name, outcomes] : kComparisons) {
    if (decoder.take(name)) return outcomes;
  }
  decoder.refuse();
}

template <typename T>
bool holds(T a, T b, uint32_t outcomes) {
  return (outcomes & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
}

Operation comparison(const Type& type) {
  const auto of = []<typename T>(T) {
    return lanewise([](T a, T b, uint32_t set) { return holds(a, b, set); });
  };
  if (type.is_integer()) return with_integer(type, of);
  if (!is_16_bit_float(type)) return type.is_wide() ? of(double{}) : of(float{});
  return with_16_bit_format(type, []<typename Format>(Format) {
    return lanewise(
        [](uint16_t a, uint16_t b, uint32_t set) { return holds(Format::widen(a), Format::widen(b), set); });
  });
}

// What `set` writes for true, in each half of a pair.
uint32_t truth_in(const Type& type) {
  if (type.is_integer()) return UINT32_MAX;
  return type.name == "f32" ? 0x3F800000 : type.name.starts_with("bf16") ? 0x3F803F80 : 0x3C003C00;
}

}  // namespace

Slot flush_subnormals(Decoder& decoder, const Type& type, Slot value, Slot result) {
  const auto flush = [](auto bits) {
    using T = decltype(bits);
    return lanewise([](T a, T exponent, T sign) { return a & exponent ? a : a & sign; });
  };
  const auto constant = [&](uint64_t bits) { return decoder.constant(bits, type.is_wide()); };
  if (type.is_wide()) {
    return decoder.compute(flush(uint64_t{}), {value, constant(0x7FFULL << 52), constant(1ULL << 63)},
                           result);
  }
  if (!is_16_bit_float(type)) {
    return decoder.compute(flush(uint32_t{}), {value, constant(0x7F800000), constant(0x80000000)}, result);
  }
  const uint32_t exponent = type.name.starts_with("bf16") ? 0x7F80 : 0x7C00;
  value = decoder.compute(flush(uint32_t{}), {value, constant(exponent), constant(0xFFFF8000)});
  return decoder.compute(flush(uint32_t{}), {value, constant(exponent << 16), constant(0x8000FFFF)}, result);
}

void saturate(Decoder& decoder, const Type& type, Slot value) {
  if (type.name != "f32" && type.name != "f64") decoder.refuse("is not emulated with .sat");
  const auto clamp = []<typename T>(T) {
    return lanewise([](T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; });
  };
  decoder.compute(type.is_wide() ? clamp(double{}) : clamp(float{}), {value}, value);
}

void begin_rounding(Decoder& decoder, std::string_view mode) {
  if (!is_directed(mode)) return;
  decoder.emit(run_set_rounding).immediate = mode == "rz"   ? FE_TOWARDZERO
                                             : mode == "rm" ? FE_DOWNWARD
                                                            : FE_UPWARD;
}

void end_rounding(Decoder& decoder, std::string_view mode) {
  if (is_directed(mode)) decoder.emit(run_set_rounding).immediate = FE_TONEAREST;
}

bool decode_float(Decoder& decoder, const Type& type) {
  Choice choice;
  if (type.name == "f32") choice = arithmetic<float>(decoder);
  if (type.name == "f64") choice = arithmetic<double>(decoder);
  if (is_16_bit_float(type)) {
    choice =
        with_16_bit_format(type, [&]<typename Format>(Format) { return packed_arithmetic<Format>(decoder); });
  }
  if (!choice) return false;
  if (decoder.operand_count() != choice->arity + 1U) decoder.refuse("has the wrong number of operands");

  const std::string_view rounding =
      is_16_bit_float(type) ? decoder.take_any({"rn"}) : decoder.take_any({"rn", "rz", "rm", "rp"});
  const bool flushes = decoder.take("ftz");
  std::array<Slot, 3> sources{};
  for (int i = 0; i < choice->arity; ++i) {
    sources[i] = decoder.source(i + 1, type.is_wide());
    if (flushes) sources[i] = flush_subnormals(decoder, type, sources[i]);
  }
  const Slot result = decoder.destination(0, choice->wide & 1);
  begin_rounding(decoder, rounding);
  decoder.compute(*choice, {sources[0], sources[1], sources[2]}, result);
  end_rounding(decoder, rounding);
  if (flushes) flush_subnormals(decoder, type, result, result);
  if (decoder.take("sat")) saturate(decoder, type, result);
  return true;
}

bool decode_comparison(Decoder& decoder) {
  const bool is_set = decoder.opcode() == "set";
  if (!is_set && decoder.opcode() != "setp") return false;
  const Slot outcomes = decoder.constant(take_comparison(decoder));
  const Type result_type = is_set ? decoder.take_type() : Type{};
  const Type type = decoder.take_type();
  Slot a = decoder.source(1, type.is_wide());
  Slot b = decoder.source(2, type.is_wide());
  if (decoder.take("ftz")) {
    a = flush_subnormals(decoder, type, a);
    b = flush_subnormals(decoder, type, b);
  }
  const bool is_pair = type.name.ends_with("x2");
  const auto results = decoder.elements(0);
  if (!is_set && !is_pair && results.size() == 1) {
    decoder.compute(comparison(type), {a, b, outcomes}, decoder.destination(0));
    return true;
  }

  const Operation upper = lanewise([](uint32_t pair) { return pair >> 16; });
  const Slot first = decoder.compute(comparison(type), {a, b, outcomes});
  const Slot second = is_pair  ? decoder.compute(comparison(type), {decoder.compute(upper, {a}),
                                                                    decoder.compute(upper, {b}), outcomes})
                      : is_set ? first
                               : decoder.compute(lanewise([](bool p) { return !p; }), {first});
  if (is_set) {
    decoder.compute(lanewise([](bool low, bool high, uint32_t truth) {
                      return truth & ((low ? 0xFFFFU : 0) | (high ? 0xFFFF0000 : 0));
                    }),
                    {first, second, decoder.constant(truth_in(result_type))}, decoder.destination(0));
  } else {
    if (results.size() != 2 || decoder.is_guarded()) decoder.refuse();
    decoder.copy(first, decoder.destination(results[0]));
    decoder.copy(second, decoder.destination(results[1]));
  }
  return true;
}

}  // namespace sluice::emulator
