// Moves, and arithmetic and logic on integers and predicates.
#include <algorithm>
#include <limits>
#include <optional>

#include "emulator/instructions/decoder.h"

namespace sluice::emulator {
namespace {

using Choice = std::optional<Operation>;

template <typename T>
constexpr uint32_t kBits = sizeof(T) * 8;

// The type of twice the width, with the same sign.
template <typename T>
using Doubled = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 8, __int128_t, std::conditional_t<sizeof(T) == 4, int64_t, int32_t>>,
    std::conditional_t<sizeof(T) == 8, __uint128_t, std::conditional_t<sizeof(T) == 4, uint64_t, uint32_t>>>;

template <typename T>
T low_bits(uint32_t count) {
  return count >= kBits<T> ? ~T{0} : (T{1} << count) - 1;
}

// Instructions whose low bits depend only on the low bits of their sources. T is unsigned.
template <typename T>
Choice modular(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (opcode == "add") return lanewise([](T a, T b) { return a + b; });
  if (opcode == "sub") return lanewise([](T a, T b) { return a - b; });
  if (opcode == "neg") return lanewise([](T a) { return -a; });
  if (opcode == "and") return lanewise([](T a, T b) { return a & b; });
  if (opcode == "or") return lanewise([](T a, T b) { return a | b; });
  if (opcode == "xor") return lanewise([](T a, T b) { return a ^ b; });
  if (opcode == "not") return lanewise([](T a) { return ~a; });
  if (opcode == "shl") return lanewise([](T a, uint32_t n) { return n < kBits<T> ? a << n : 0; });
  if (opcode == "mul" && decoder.take("lo")) return lanewise([](T a, T b) { return a * b; });
  if (opcode == "mad" && decoder.take("lo")) return lanewise([](T a, T b, T c) { return a * b + c; });
  return std::nullopt;
}

template <typename T>
Choice arithmetic(Decoder& decoder) {
  using Unsigned = std::make_unsigned_t<T>;
  using Wide = Doubled<T>;
  const std::string_view opcode = decoder.opcode();
  if (opcode == "min") return lanewise([](T a, T b) { return std::min(a, b); });
  if (opcode == "max") return lanewise([](T a, T b) { return std::max(a, b); });
  if (opcode == "shr") {
    return lanewise([](T a, uint32_t n) -> T {
      return n < kBits<T> || std::is_signed_v<T> ? a >> std::min(n, kBits<T> - 1) : 0;
    });
  }
  if (opcode == "mul" && decoder.take("hi"))
    return lanewise([](T a, T b) -> T { return Wide{a} * b >> kBits<T>; });
  if (opcode == "mad" && decoder.take("hi")) {
    return lanewise([](T a, T b, Unsigned c) -> Unsigned { return (Wide{a} * b >> kBits<T>)+c; });
  }
  // A card does not trap on a zero divisor. Its result is unspecified.
  static constexpr auto kNegates = [](T b) { return std::is_signed_v<T> && b == T(-1); };
  if (opcode == "div") {
    return lanewise([](T a, T b) -> T {
      return b == 0 ? T(kPoison) : kNegates(b) ? T(-Unsigned(a)) : a / b;
    });
  }
  if (opcode == "rem")
    return lanewise([](T a, T b) -> T { return b == 0 ? T(kPoison) : kNegates(b) ? 0 : a % b; });
  if constexpr (std::is_signed_v<T>) {
    if (opcode == "abs") return lanewise([](T a) -> Unsigned { return a < 0 ? -Unsigned(a) : a; });
  }
  if constexpr (sizeof(T) < 8) {
    using Sum = std::make_unsigned_t<Wide>;
    if (opcode == "mul" && decoder.take("wide")) return lanewise([](T a, T b) { return Wide{a} * b; });
    if (opcode == "mad" && decoder.take("wide"))
      return lanewise([](T a, T b, Sum c) { return Wide{a} * b + c; });
  }
  return std::nullopt;
}

template <typename T>
T extract_field(T a, uint32_t position, uint32_t length) {
  using Unsigned = std::make_unsigned_t<T>;
  position &= 0xFF;
  length &= 0xFF;
  const uint32_t inside = position < kBits<T> ? std::min(length, kBits<T> - position) : 0;
  const Unsigned field = Unsigned(a) >> std::min(position, kBits<T> - 1) & low_bits<Unsigned>(inside);
  const bool negative =
      std::is_signed_v<T> && length > 0 && a >> std::min(position + length - 1, kBits<T> - 1) & 1;
  return negative ? field | ~low_bits<Unsigned>(inside) : field;
}

template <typename T>
Choice bit_field(Decoder& decoder) {
  using Unsigned = std::make_unsigned_t<T>;
  const std::string_view opcode = decoder.opcode();
  if (opcode == "bfe") return lanewise([](T a, uint32_t at, uint32_t n) { return extract_field(a, at, n); });
  if (opcode == "bfind") {
    // The highest bit that differs from the sign, or -1.
    static constexpr auto kFind = [](T a) -> int32_t {
      return std::bit_width(Unsigned(a < T{} ? ~a : a)) - 1;
    };
    if (!decoder.take("shiftamt")) return lanewise([](T a) { return kFind(a); });
    return lanewise([](T a) -> int32_t { return kFind(a) < 0 ? -1 : kBits<T> - 1 - kFind(a); });
  }
  if constexpr (std::is_unsigned_v<T>) {
    if (opcode == "popc") return lanewise([](T a) { return std::popcount(a); });
    if (opcode == "clz") return lanewise([](T a) { return std::countl_zero(a); });
    if (opcode == "brev") {
      return lanewise([](T a) {
        T reversed = 0;
        for (uint32_t bit = 0; bit < kBits<T>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
        return reversed;
      });
    }
    if (opcode == "bfi") {
      return lanewise([](T field, T base, uint32_t position, uint32_t length) {
        position &= 0xFF;
        if (position >= kBits<T>) return base;
        const T mask = low_bits<T>(length & 0xFF) << position;
        return (base & ~mask) | (field << position & mask);
      });
    }
  }
  return std::nullopt;
}

uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t selector = selectors >> 4 * i;
    const uint32_t byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xFF;
    result |= (selector & 8 ? -(byte >> 7) & 0xFF : byte) << 8 * i;
  }
  return result;
}

uint32_t look_up_logic(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  const auto choose = [](uint32_t by, uint32_t one, uint32_t zero) { return (by & one) | (~by & zero); };
  const auto by_c = [&](int row) { return choose(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
  return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
}

template <typename A, typename B>
Operation dot_product() {
  return lanewise([](uint32_t a, uint32_t b, uint32_t sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += A(a >> shift) * B(b >> shift);
    return sum;
  });
}

Choice only_32_bits(Decoder& decoder, const Type& type) {
  const std::string_view opcode = decoder.opcode();
  if (opcode == "prmt")
    return lanewise([](uint32_t a, uint32_t b, uint32_t c) { return permute_bytes(a, b, c); });
  if (opcode == "lop3") {
    return lanewise(
        [](uint32_t a, uint32_t b, uint32_t c, uint32_t table) { return look_up_logic(a, b, c, table); });
  }
  if (opcode == "dp4a") {
    const bool b_is_signed = decoder.take_type().kind == Type::kSigned;
    if (type.kind == Type::kSigned)
      return b_is_signed ? dot_product<int8_t, int8_t>() : dot_product<int8_t, uint8_t>();
    return b_is_signed ? dot_product<uint8_t, int8_t>() : dot_product<uint8_t, uint8_t>();
  }
  return std::nullopt;
}

void decode_funnel_shift(Decoder& decoder) {
  const Operation limit = decoder.take_any({"clamp", "wrap"}) == "clamp"
                              ? lanewise([](uint32_t n) { return std::min(n, 32U); })
                              : lanewise([](uint32_t n) { return n & 31; });
  const Operation shift = decoder.take_any({"l", "r"}) == "l"
                              ? lanewise([](uint32_t low, uint32_t high, uint32_t n) -> uint32_t {
                                  return (uint64_t{high} << 32 | low) << (n & 63) >> 32;
                                })
                              : lanewise([](uint32_t low, uint32_t high, uint32_t n) -> uint32_t {
                                  return (uint64_t{high} << 32 | low) >> (n & 63);
                                });
  const Slot count = decoder.compute(limit, {decoder.source(3)});
  decoder.compute(shift, {decoder.source(1), decoder.source(2), count}, decoder.destination(0));
}

// Multi-word arithmetic: `.cc` sets the carry or borrow, and addc, subc and madc add or subtract it.
template <typename T>
void decode_with_carry(Decoder& decoder, bool takes_carry, bool sets_carry) {
  constexpr bool kWide = sizeof(T) == 8;
  const bool subtracts = decoder.opcode().starts_with("sub");
  Slot a = decoder.source(1, kWide);
  Slot b = decoder.source(2, kWide);
  if (decoder.opcode().starts_with("mad")) {
    a = decoder.compute(decoder.take_any({"lo", "hi"}) == "lo"
                            ? lanewise([](T x, T y) { return x * y; })
                            : lanewise([](T x, T y) -> T { return Doubled<T>{x} * y >> kBits<T>; }),
                        {a, b});
    b = decoder.source(3, kWide);
  }
  const Slot carry = takes_carry ? decoder.carry() : decoder.constant(0);
  const Slot result = decoder.compute(subtracts ? lanewise([](T x, T y, bool c) -> T { return x - y - c; })
                                                : lanewise([](T x, T y, bool c) -> T { return x + y + c; }),
                                      {a, b, carry});
  if (sets_carry) {
    decoder.compute(subtracts ? lanewise([](T x, T y, bool c) { return x < y || (c && x == y); })
                              : lanewise([](T x, T y, bool c) { return ~x < y || (c && ~x == y); }),
                    {a, b, carry}, decoder.carry());
  }
  decoder.copy(result, decoder.destination(0, kWide));
}

// `mov.b32 r, {a, b}`, with the first element in the lowest bits.
void decode_pack(Decoder& decoder, const Type& type) {
  const auto parts = decoder.elements(1);
  const auto part = [&](int i) { return decoder.source(parts[i]); };
  const Operation bytes = lanewise([](uint8_t a, uint8_t b) -> uint32_t { return b << 8 | a; });
  const Operation halves = lanewise([](uint16_t a, uint32_t b) { return b << 16 | a; });
  const Operation words = lanewise([](uint32_t a, uint32_t b) { return uint64_t{b} << 32 | a; });
  const Operation whole = type.bytes == 8 ? words : type.bytes == 4 ? halves : bytes;
  const Operation half = type.bytes == 8 ? halves : bytes;
  if (parts.size() != 2 && parts.size() != 4) decoder.refuse();
  const Slot low = parts.size() == 2 ? part(0) : decoder.compute(half, {part(0), part(1)});
  const Slot high = parts.size() == 2 ? part(1) : decoder.compute(half, {part(2), part(3)});
  decoder.compute(whole, {low, high}, decoder.destination(0, type.is_wide()));
}

void decode_unpack(Decoder& decoder, const Type& type) {
  const auto parts = decoder.elements(0);
  const Slot whole = decoder.source(1, type.is_wide());
  const Operation extract = with_bits(type, []<typename T>(T) {
    return lanewise([](T a, uint32_t shift) -> uint32_t { return a >> shift; });
  });
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].name == "_") continue;
    decoder.compute(extract, {whole, decoder.constant(i * type.bytes * 8 / parts.size())},
                    decoder.destination(parts[i]));
  }
}

}  // namespace

bool decode_move(Decoder& decoder) {
  if (decoder.opcode() == "selp") {
    decoder.apply(with_bits(decoder.take_type(), []<typename T>(T) {
      return lanewise([](T a, T b, bool first) { return first ? a : b; });
    }));
    return true;
  }
  if (decoder.opcode() != "mov") return false;
  const Type type = decoder.take_type();
  if (decoder.operand(1).kind == Operand::kList) {
    decode_pack(decoder, type);
  } else if (decoder.operand(0).kind == Operand::kList) {
    decode_unpack(decoder, type);
  } else if (type.kind == Type::kPredicate) {
    decoder.apply(lanewise([](bool p) { return p; }));
  } else {
    const Slot from = decoder.source(1, type.is_wide());
    decoder.copy(from, decoder.destination(0, type.is_wide()));
  }
  return true;
}

bool decode_integer(Decoder& decoder, const Type& type) {
  if (decoder.opcode() == "shf") {
    decode_funnel_shift(decoder);
    return true;
  }
  const std::string_view opcode = decoder.opcode();
  const bool takes_carry = opcode == "addc" || opcode == "subc" || opcode == "madc";
  const bool sets_carry =
      (takes_carry || opcode == "add" || opcode == "sub" || opcode == "mad") && decoder.take("cc");
  if (takes_carry || sets_carry) {
    if (type.kind == Type::kSigned && opcode.starts_with("mad")) return false;
    with_bits(type, [&]<typename T>(T) { decode_with_carry<T>(decoder, takes_carry, sets_carry); });
    return true;
  }
  Choice choice;
  if (type.kind == Type::kPredicate) {
    if (opcode == "not") choice = lanewise([](bool p) { return !p; });
    if (opcode == "and") choice = lanewise([](bool p, bool q) { return p && q; });
    if (opcode == "or") choice = lanewise([](bool p, bool q) { return p || q; });
    if (opcode == "xor") choice = lanewise([](bool p, bool q) { return p != q; });
  } else if (type.bytes >= 2) {
    choice = with_bits(type, [&]<typename T>(T) { return modular<T>(decoder); });
    if (!choice && type.bytes == 4) choice = only_32_bits(decoder, type);
    if (!choice) {
      choice = with_integer(type, [&]<typename T>(T) -> Choice {
        if constexpr (sizeof(T) >= 4) {
          if (const Choice field = bit_field<T>(decoder)) return field;
        }
        return arithmetic<T>(decoder);
      });
    }
  }
  if (choice) decoder.apply(*choice);
  return choice.has_value();
}

}  // namespace sluice::emulator
