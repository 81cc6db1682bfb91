// What the threads of a warp or a block do together: shuffles, votes, reductions and barriers.
#include <algorithm>

#include "emulator/instructions/decoder.h"

namespace sluice::emulator {
namespace {

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// Operands: the result, whether its source lane was in range, the value, b, c, and the member mask.
template <Shuffle kMode>
void run_shuffle(Warp& warp, const Op& op, Mask active) {
  const uint32_t* values = warp.lanes(op.operands[2]);
  const uint32_t* b = warp.lanes(op.operands[3]);
  const uint32_t* c = warp.lanes(op.operands[4]);
  const uint32_t* members = warp.lanes(op.operands[5]);
  Lanes<uint32_t> sources;
  Lanes<uint32_t> in_range;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int distance = b[lane] & 31;
    const int segment = c[lane] >> 8 & 31;
    const int limit = (lane & segment) | (c[lane] & 31 & ~segment);
    const int source = kMode == Shuffle::kUp          ? lane - distance
                       : kMode == Shuffle::kDown      ? lane + distance
                       : kMode == Shuffle::kButterfly ? lane ^ distance
                                                      : (lane & segment) | (distance & ~segment);
    in_range[lane] = kMode == Shuffle::kUp ? source >= limit : source <= limit;
    sources[lane] = in_range[lane] ? source : lane;
  }
  Lanes<uint32_t> results;
  for (int lane = 0; lane < kLanes; ++lane) results[lane] = values[sources[lane]];
  // A lane that does not take part gives an undefined value.
  for (int lane = 0; lane < kLanes; ++lane) {
    results[lane] = (active & members[lane]) >> sources[lane] & 1 ? results[lane] : kPoison;
  }
  warp.write(op.operands[0], results, active);
  warp.write(op.operands[1], in_range, active);
}

// Operands: the result, the value, and the member mask. F gets the values, a lane's members, and that lane.
template <typename T, typename F>
Handler over_members(F /*function*/) {
  return [](Warp& warp, const Op& op, Mask active) {
    const Bits<T>* values = warp.lanes<T>(op.operands[1]);
    const uint32_t* members = warp.lanes(op.operands[2]);
    Lanes<uint32_t> results{};
    for_each_lane(active, [&](int lane) { results[lane] = F{}(values, members[lane] & active, lane); });
    warp.write(op.operands[0], results, active);
  };
}

template <typename T, typename Combine>
Handler reduction(Combine /*combine*/) {
  return over_members<T>([](const uint32_t* values, Mask members, int lane) {
    T result = values[lane];
    for_each_lane(members & ~(1U << lane), [&](int other) { result = Combine{}(result, T(values[other])); });
    return result;
  });
}

template <typename T>
Handler take_reduction(Decoder& decoder) {
  if (decoder.take("min")) return reduction<T>([](T a, T b) { return std::min(a, b); });
  if (decoder.take("max")) return reduction<T>([](T a, T b) { return std::max(a, b); });
  if (decoder.take("add")) return reduction<uint32_t>([](uint32_t a, uint32_t b) { return a + b; });
  if (decoder.take("and")) return reduction<uint32_t>([](uint32_t a, uint32_t b) { return a & b; });
  if (decoder.take("or")) return reduction<uint32_t>([](uint32_t a, uint32_t b) { return a | b; });
  if (decoder.take("xor")) return reduction<uint32_t>([](uint32_t a, uint32_t b) { return a ^ b; });
  decoder.refuse();
}

// F gets the members whose predicate is true, and all members.
template <typename F>
Handler vote(F /*function*/) {
  return [](Warp& warp, const Op& op, Mask active) {
    const Mask ayes = warp.true_lanes(op.operands[1]) & active;
    const uint32_t* members = warp.lanes(op.operands[2]);
    Lanes<uint32_t> results;
    for (int lane = 0; lane < kLanes; ++lane)
      results[lane] = F{}(ayes & members[lane], active & members[lane]);
    warp.write(op.operands[0], results, active);
  };
}

Handler take_vote(Decoder& decoder) {
  if (decoder.take("ballot")) return vote([](Mask ayes, Mask) { return ayes; });
  if (decoder.take("any")) return vote([](Mask ayes, Mask) { return ayes != 0; });
  if (decoder.take("all")) return vote([](Mask ayes, Mask all) { return ayes == all; });
  if (decoder.take("uni")) return vote([](Mask ayes, Mask all) { return ayes == 0 || ayes == all; });
  decoder.refuse();
}

template <typename T>
Handler match_any() {
  return over_members<T>([](const T* values, Mask members, int lane) {
    Mask equal = 0;
    for (int other = 0; other < kLanes; ++other) equal |= Mask{values[other] == values[lane]} << other;
    return equal & members;
  });
}

// The member mask is the last operand.
Slot converge(Decoder& decoder) {
  if (!decoder.take("sync")) decoder.refuse();
  const Slot members = decoder.source(decoder.operand_count() - 1);
  decoder.emit(Control::kConverge, {members});
  return members;
}

void decode_shuffle(Decoder& decoder) {
  const std::string_view mode = decoder.take_any({"up", "down", "bfly", "idx"});
  const Handler run = mode == "up"     ? run_shuffle<Shuffle::kUp>
                      : mode == "down" ? run_shuffle<Shuffle::kDown>
                      : mode == "bfly" ? run_shuffle<Shuffle::kButterfly>
                                       : run_shuffle<Shuffle::kIndex>;
  decoder.take("b32");
  const Slot members = converge(decoder);
  const auto results = decoder.elements(0);
  decoder.emit(run, {decoder.destination(results[0]),
                     results.size() > 1 ? decoder.destination(results[1]) : decoder.scratch(),
                     decoder.source(1), decoder.source(2), decoder.source(3), members});
}

void decode_barrier(Decoder& decoder) {
  if (decoder.take("warp")) {
    decoder.take("sync");
    decoder.emit(Control::kSyncWarp, {decoder.source(0)});
    return;
  }
  decoder.take("cta");
  decoder.take("aligned");
  const std::string_view kind = decoder.take_any({"sync", "arrive", "red"});
  const Slot zero = decoder.constant(0);
  const Slot count = decoder.scratch();
  if (kind != "red") {
    const Slot threads = decoder.operand_count() > 1 ? decoder.source(1) : zero;
    decoder.emit(kind == "arrive" ? Control::kArrive : Control::kBarrier,
                 {decoder.source(0), threads, zero, count});
    return;
  }
  decoder.take_type();
  const std::string_view reduction = decoder.take_any({"popc", "and", "or"});
  const Operation is_zero = lanewise([](uint32_t a) { return a == 0; });
  Slot predicate = decoder.source(decoder.operand_count() - 1);
  if (reduction == "and") predicate = decoder.compute(is_zero, {predicate});
  const Slot threads = decoder.operand_count() > 3 ? decoder.source(2) : zero;
  decoder.emit(Control::kBarrier, {decoder.source(1), threads, predicate, count});
  if (reduction == "popc") return decoder.copy(count, decoder.destination(0));
  decoder.compute(reduction == "and" ? is_zero : lanewise([](uint32_t a) { return a != 0; }), {count},
                  decoder.destination(0));
}

}  // namespace

bool decode_collective(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (opcode == "bar" || opcode == "barrier") {
    decode_barrier(decoder);
  } else if (opcode == "shfl") {
    decode_shuffle(decoder);
  } else if (opcode == "activemask" && decoder.take("b32")) {
    decoder.emit(
        [](Warp& warp, const Op& op, Mask active) { warp.broadcast(op.operands[0], active, active); },
        {decoder.destination(0)});
  } else if (opcode == "vote" || opcode == "redux" || (opcode == "match" && decoder.take("any"))) {
    const Type type = decoder.take_type();
    if (type.kind == Type::kFloat) decoder.refuse();
    const Handler run = opcode == "vote"    ? take_vote(decoder)
                        : opcode == "match" ? with_bits(type, []<typename T>(T) { return match_any<T>(); })
                        : type.kind == Type::kSigned ? take_reduction<int32_t>(decoder)
                                                     : take_reduction<uint32_t>(decoder);
    const Slot members = converge(decoder);
    decoder.emit(run, {decoder.destination(0), decoder.source(1, type.is_wide()), members});
  } else {
    return false;
  }
  return true;
}

}  // namespace sluice::emulator
