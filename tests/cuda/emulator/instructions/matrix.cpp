// The tensor cores' instructions: `mma`, `ldmatrix` and `movmatrix`.
//
// A register holds 8 rows of a matrix, across the warp. Row `g` is in lanes 4g to 4g + 3, with 32 bits in
// each.
#include <cstring>

#include "emulator/instructions/access.h"
#include "emulator/instructions/floats.h"

namespace sluice::emulator {
namespace {

using Floats [[gnu::vector_size(32)]] = float;
using Words [[gnu::vector_size(32)]] = uint32_t;
using Quad [[gnu::vector_size(16), gnu::aligned(4)]] = float;
using Row [[gnu::vector_size(16), gnu::aligned(2)]] = uint16_t;

// An element type of A and B: how many a register holds, and the value of one. 8-bit integers are exact as
// floats, and so are the sums of their products.
template <typename Format, int kCount>
struct Packed {
  static constexpr int kPerRegister = kCount;
  static float element(uint32_t bits, int index) { return Format::widen(bits >> index * 32 / kCount); }
};

struct Tf32 {
  static float widen(uint32_t bits) { return from_bits<float>(bits & ~0x1FFFU); }
};

template <typename T>
struct Integer {
  static float widen(uint32_t bits) { return static_cast<T>(bits); }
};

void require_whole_warp(Mask active) {
  require(active == kAllLanes, CUDA_ERROR_ILLEGAL_INSTRUCTION,
          "the instruction needs the whole warp, and has only lanes {:#010x}", active);
}

// Turns B's 8 columns of 4 words into 4 rows of 8. The columns come in the order 0, 2, 4, 6, 1, 3, 5, 7,
// which is how the accumulator's pairs of registers hold them.
std::array<Words, 4> rows_of_b(const uint32_t* lanes) {
  std::array<Words, 4> rows;
  std::memcpy(rows.data(), lanes, sizeof rows);
  const auto even = [](Words a, Words b) { return __builtin_shufflevector(a, b, 0, 8, 2, 10, 4, 12, 6, 14); };
  const auto odd = [](Words a, Words b) { return __builtin_shufflevector(a, b, 1, 9, 3, 11, 5, 13, 7, 15); };
  const auto low = [](Words a, Words b) { return __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13); };
  const auto high = [](Words a, Words b) {
    return __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
  };
  const std::array<Words, 4> mixed = {even(rows[0], rows[1]), even(rows[2], rows[3]), odd(rows[0], rows[1]),
                                      odd(rows[2], rows[3])};
  return {low(mixed[0], mixed[1]), low(mixed[2], mixed[3]), high(mixed[0], mixed[1]),
          high(mixed[2], mixed[3])};
}

// Tensor cores round toward zero, so the error of a long sum grows faster than it does on the CPU.
uint32_t truncated_sum(float a, float b) {
  const float sum = a + b;
  const float part = sum - a;
  const float error = (a - (sum - part)) + (b - part);
  return to_bits(sum) - (sum > 0 ? error < 0 : error > 0);
}

// D = A * B + C for 16 x 8 outputs. Operands 0-3 are D, 4-7 C, 8-11 A and 12-13 B; `count` is B's registers.
// The products are summed before C is added, so that, as on a card, the result depends on how K is cut.
template <typename Element, bool kIsInteger = false>
void run_mma(Warp& warp, const Op& op, Mask active) {
  constexpr int kPer = Element::kPerRegister;
  require_whole_warp(active);
  alignas(32) float a[4][kPer][kLanes];
  Floats b[2][kPer][4];
  for (int r = 0; r < 2 * op.count; ++r) {
    const uint32_t* bits = warp.lanes(op.operands[8 + r]);
    for (int e = 0; e < kPer; ++e) {
      for (int lane = 0; lane < kLanes; ++lane) a[r][e][lane] = Element::element(bits[lane], e);
    }
  }
  for (int r = 0; r < op.count; ++r) {
    const auto bits = std::bit_cast<Lanes<uint32_t>>(rows_of_b(warp.lanes(op.operands[12 + r])));
    for (int e = 0; e < kPer; ++e) {
      auto* values = reinterpret_cast<float*>(b[r][e]);
      for (int i = 0; i < kLanes; ++i) values[i] = Element::element(bits[i], e);
    }
  }

  std::array<Lanes<uint32_t>, 4> d;
  for (int half = 0; half < 2; ++half) {
    Floats sums[8] = {};
    for (int r = 0; r < op.count; ++r) {
      for (int t = 0; t < 4; ++t) {
        for (int e = 0; e < kPer; ++e) {
          for (int g = 0; g < 8; ++g) sums[g] += a[2 * r + half][e][4 * g + t] * b[r][e][t];
        }
      }
    }
    Lanes<float> products[2];
    for (int g = 0; g < 8; ++g) {
      *reinterpret_cast<Quad*>(&products[0][4 * g]) = __builtin_shufflevector(sums[g], sums[g], 0, 1, 2, 3);
      *reinterpret_cast<Quad*>(&products[1][4 * g]) = __builtin_shufflevector(sums[g], sums[g], 4, 5, 6, 7);
    }
    for (int column = 0; column < 2; ++column) {
      const uint32_t* c = warp.lanes(op.operands[4 + 2 * half + column]);
      for (int lane = 0; lane < kLanes; ++lane) {
        const float product = products[column][lane];
        d[2 * half + column][lane] = kIsInteger ? c[lane] + static_cast<int32_t>(product)
                                                : truncated_sum(from_bits<float>(c[lane]), product);
      }
    }
  }
  for (int i = 0; i < 4; ++i) warp.write(op.operands[i], d[i], kAllLanes);
  if (warp.block->counters != nullptr) warp.block->counters->count_mma();
}

// Of 8 x 8 elements of 16 bits. Three perfect shuffles swap the bits of the row and the column.
void transpose(uint32_t* lanes) {
  auto* rows = reinterpret_cast<Row*>(lanes);
  for (int round = 0; round < 3; ++round) {
    Row zipped[8];
    for (int i = 0; i < 4; ++i) {
      zipped[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      zipped[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    std::memcpy(rows, zipped, sizeof zipped);
  }
}

// Each of the first 8 * `count` lanes gives the address of a row.
template <bool kTransposed>
void run_load_matrix(Warp& warp, const Op& op, Mask active) {
  require_whole_warp(active);
  Lanes<std::byte*> rows;
  resolve(warp, op, sizeof(Row), Access::kLoad, kAllLanes >> (kLanes - 8 * op.count), rows);
  for (int matrix = 0; matrix < op.count; ++matrix) {
    uint32_t* lanes = warp.lanes(op.operands[1 + matrix]);
    for (int row = 0; row < 8; ++row) std::memcpy(lanes + 4 * row, rows[8 * matrix + row], sizeof(Row));
    if (kTransposed) transpose(lanes);
  }
}

void run_move_matrix(Warp& warp, const Op& op, Mask active) {
  require_whole_warp(active);
  warp.registers[op.operands[0]] = warp.registers[op.operands[1]];
  transpose(warp.lanes(op.operands[0]));
}

void decode_mma(Decoder& decoder) {
  const Type accumulator = decoder.take_type();
  const Type element = decoder.take_type();
  if (decoder.take_type().name != element.name || decoder.take_type().name != accumulator.name)
    decoder.refuse();
  Handler run = nullptr;
  if (accumulator.name == "f32") {
    if (element.name == "bf16") run = run_mma<Packed<Bfloat, 2>>;
    if (element.name == "f16") run = run_mma<Packed<Half, 2>>;
    if (element.name == "tf32") run = run_mma<Packed<Tf32, 1>>;
    if (element.name == "e4m3") run = run_mma<Packed<E4m3, 4>>;
  } else if (accumulator.name == "s32") {
    if (element.name == "s8") run = run_mma<Packed<Integer<int8_t>, 4>, true>;
    if (element.name == "u8") run = run_mma<Packed<Integer<uint8_t>, 4>, true>;
  }
  const auto a = decoder.elements(1);
  const auto b = decoder.elements(2);
  if (run == nullptr || b.size() > 2 || a.size() != 2 * b.size() || decoder.elements(0).size() != 4 ||
      decoder.elements(3).size() != 4 ||
      !decoder.take(fmt::format("m16n8k{}", b.size() * 16 / element.bytes)) || !decoder.take("row") ||
      !decoder.take("col")) {
    decoder.refuse();
  }
  decltype(Op::operands) slots{};
  for (int i = 0; i < 4; ++i) slots[4 + i] = decoder.source(decoder.elements(3)[i]);
  for (size_t i = 0; i < a.size(); ++i) slots[8 + i] = decoder.source(a[i]);
  for (size_t i = 0; i < b.size(); ++i) slots[12 + i] = decoder.source(b[i]);
  for (int i = 0; i < 4; ++i) slots[i] = decoder.destination(decoder.elements(0)[i]);
  Op& op = decoder.emit(run);
  op.operands = slots;
  op.count = b.size();
}

void decode_load_matrix(Decoder& decoder) {
  const Decoder::Address address = decoder.address(1, take_space(decoder));
  std::vector<Slot> results;
  for (const Operand& element : decoder.elements(0)) results.push_back(decoder.destination(element));
  if (results.size() > 4 || !decoder.take(fmt::format("x{}", results.size()))) decoder.refuse();
  const Handler run = decoder.take("trans") ? run_load_matrix<true> : run_load_matrix<false>;
  emit_access(decoder, run, address, results).count = results.size();
}

}  // namespace

bool decode_matrix(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (opcode != "mma" && opcode != "ldmatrix" && opcode != "movmatrix") return false;
  if (!decoder.take("sync") || !decoder.take("aligned")) decoder.refuse();
  decoder.emit(Control::kConverge);
  if (opcode == "mma") {
    decode_mma(decoder);
    return true;
  }
  if (!decoder.take("m8n8") || !decoder.take("b16")) decoder.refuse();
  if (opcode == "ldmatrix") {
    decode_load_matrix(decoder);
  } else {
    decoder.take("trans");
    decoder.emit(run_move_matrix, {decoder.destination(0), decoder.source(1)});
  }
  return true;
}

}  // namespace sluice::emulator
