// Loads, stores, atomics and asynchronous copies.
#include "emulator/instructions/access.h"

#include <algorithm>
#include <cstring>

namespace sluice::emulator {
namespace {

using Pointers = Lanes<std::byte*>;

void resolve_global(Warp& warp, const MemoryAccess& access, const Addresses& addresses, Mask active,
                    Pointers& pointers) {
  BlockMemory& block = *warp.block;
  Allocation*& recent = block.recent[access.line % block.recent.size()];
  Allocation* allocation = recent;
  for_each_lane(active, [&](int lane) {
    if (allocation == nullptr || !allocation->holds(addresses[lane], access.bytes)) [[unlikely]] {
      allocation = &block.global.holding(addresses[lane], access.bytes, CUDA_ERROR_ILLEGAL_ADDRESS);
      require(allocation->device() == block.device || allocation->device() == kHost,
              CUDA_ERROR_ILLEGAL_ADDRESS, "device {} cannot reach the memory of device {}", block.device,
              allocation->device());
      recent = allocation;
    }
    pointers[lane] = allocation->element(addresses[lane]);
  });
  if (access.access == Access::kLoad) {
    for_each_lane(active, [&](int lane) { block.races.load(addresses[lane], access.bytes); });
  } else if (access.access == Access::kStore) {
    for_each_lane(active, [&](int lane) { block.races.store(addresses[lane], access.bytes); });
  } else if (active != 0) {
    block.races.atomic();
  }
  if (block.counters != nullptr) {
    block.counters->count_global(access.line, access.access, addresses, active, access.bytes);
  }
}

// For the spaces that are one array: the block's shared memory, a thread's local memory, and the parameters.
void resolve_array(Warp& warp, const MemoryAccess& access, Space space, const Addresses& addresses,
                   Mask active, Pointers& pointers) {
  const bool is_shared = space == Space::kShared;
  const bool is_local = space == Space::kLocal;
  const std::span<std::byte> array = is_shared  ? warp.block->shared
                                     : is_local ? std::span(warp.local).first(warp.local.size() / kLanes)
                                                : warp.block->parameters;
  require(space != Space::kParameter || access.access == Access::kLoad, CUDA_ERROR_ILLEGAL_ADDRESS,
          "a kernel's parameters are read-only");
  const uint32_t first = is_shared ? kSharedBase : 0;
  const int64_t last = std::ssize(array) - access.bytes;
  const size_t stride = is_local ? array.size() : 0;
  Mask outside = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t offset = static_cast<uint32_t>(addresses[lane] - first);
    outside |= Mask{offset > last} << lane;
    pointers[lane] = array.data() + stride * lane + offset;
  }
  outside &= active;
  if (outside != 0) {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "{} bytes at offset {} are outside the {} bytes of {} memory",
         access.bytes, static_cast<int32_t>(addresses[std::countr_zero(outside)] - first), array.size(),
         is_shared  ? "shared"
         : is_local ? "local"
                    : "parameter");
  }
  if (is_shared && warp.block->counters != nullptr) {
    warp.block->counters->count_shared(access.line, access.access, addresses, active, access.bytes);
  }
}

template <typename T>
T read(const std::byte* pointer) {
  T value;
  std::memcpy(&value, pointer, sizeof value);
  return value;
}

template <typename T>
void run_load(Warp& warp, const Op& op, Mask active) {
  Pointers pointers;
  resolve(warp, op, sizeof(T) * op.count, Access::kLoad, active, pointers);
  for (int i = 0; i < op.count; ++i) {
    Bits<T>* values = warp.lanes<T>(op.operands[i + 1]);
    for_each_lane(active, [&](int lane) { values[lane] = to_bits(read<T>(pointers[lane] + i * sizeof(T))); });
  }
}

// Every lane has the same address.
template <typename T>
void run_uniform_load(Warp& warp, const Op& op, Mask active) {
  Pointers pointers;
  resolve(warp, op, sizeof(T) * op.count, Access::kLoad, 1, pointers);
  for (int i = 0; i < op.count; ++i) {
    warp.broadcast(op.operands[i + 1], to_bits(read<T>(pointers[0] + i * sizeof(T))), active);
  }
}

template <typename T>
void run_store(Warp& warp, const Op& op, Mask active) {
  Pointers pointers;
  resolve(warp, op, sizeof(T) * op.count, Access::kStore, active, pointers);
  for (int i = 0; i < op.count; ++i) {
    const Bits<T>* values = warp.lanes<T>(op.operands[i + 1]);
    for_each_lane(active, [&](int lane) { reinterpret_cast<T*>(pointers[lane])[i] = values[lane]; });
  }
}

// Lanes take their turns from the last to the first, since nothing promises that the first goes first.
template <typename T, typename Update>
Handler atomic(Update /*update*/) {
  return [](Warp& warp, const Op& op, Mask active) {
    Pointers pointers;
    resolve(warp, op, sizeof(T), Access::kAtomic, active, pointers);
    for (int lane = kLanes - 1; lane >= 0; --lane) {
      if ((active >> lane & 1) == 0) continue;
      const T old = read<T>(pointers[lane]);
      *reinterpret_cast<T*>(pointers[lane]) =
          Update{}(old, T(warp.lanes<T>(op.operands[2])[lane]), T(warp.lanes<T>(op.operands[3])[lane]));
      warp.lanes<T>(op.operands[1])[lane] = old;
    }
  };
}

template <typename T>
Handler take_atomic(Decoder& decoder) {
  if (decoder.take("min")) return atomic<T>([](T old, T b, T) { return std::min(old, b); });
  if (decoder.take("max")) return atomic<T>([](T old, T b, T) { return std::max(old, b); });
  if constexpr (std::is_signed_v<T>) {
    return take_atomic<std::make_unsigned_t<T>>(decoder);
  } else {
    if (decoder.take("add")) return atomic<T>([](T old, T b, T) { return old + b; });
    if (decoder.take("and")) return atomic<T>([](T old, T b, T) { return old & b; });
    if (decoder.take("or")) return atomic<T>([](T old, T b, T) { return old | b; });
    if (decoder.take("xor")) return atomic<T>([](T old, T b, T) { return old ^ b; });
    if (decoder.take("inc")) return atomic<T>([](T old, T b, T) { return old >= b ? 0 : old + 1; });
    if (decoder.take("dec"))
      return atomic<T>([](T old, T b, T) { return old == 0 || old > b ? b : old - 1; });
    if (decoder.take("exch")) return atomic<T>([](T, T b, T) { return b; });
    if (decoder.take("cas")) return atomic<T>([](T old, T b, T c) { return old == b ? c : old; });
    decoder.refuse();
  }
}

// Operands: the shared address, the global address, its offset, and how many bytes to read. The target holds
// poison until the thread waits for the copy, since on a card it may change at any time until then.
void run_async_copy(Warp& warp, const Op& op, Mask active) {
  const uint32_t* source_bytes = warp.lanes(op.operands[3]);
  const auto offset = static_cast<int64_t>(warp.lanes<uint64_t>(op.operands[2])[0]);
  Mask whole = 0;
  for (int lane = 0; lane < kLanes; ++lane) whole |= Mask{source_bytes[lane] == op.count} << lane;
  Pointers targets;
  Pointers sources{};
  resolve(warp, op, op.count, Access::kStore, active, targets);
  resolve(warp, {Space::kGlobal, op.operands[1], offset, op.count, Access::kLoad, op.line}, active & whole,
          sources);
  for_each_lane(active & ~whole, [&](int lane) {
    const uint32_t bytes = source_bytes[lane];
    const uint64_t address = warp.lanes<uint64_t>(op.operands[1])[lane] + offset;
    require(bytes < op.count, CUDA_ERROR_ILLEGAL_INSTRUCTION, "a copy of {} bytes reads {}", op.count, bytes);
    require(address % op.count == 0, CUDA_ERROR_MISALIGNED_ADDRESS, "address {:#x} is not a multiple of {}",
            address, op.count);
    if (bytes == 0) return;
    sources[lane] = warp.block->global.holding(address, bytes, CUDA_ERROR_ILLEGAL_ADDRESS).element(address);
  });
  for_each_lane(active, [&](int lane) {
    auto* target = reinterpret_cast<uint32_t*>(targets[lane]);
    op.count == 16 ? std::fill_n(target, 4, kPoison) : std::fill_n(target, op.count / 4, kPoison);
    warp.copies.push_back({targets[lane], sources[lane], warp.committed_groups[lane],
                           static_cast<uint8_t>(lane), op.count, static_cast<uint8_t>(source_bytes[lane])});
  });
}

void run_fence(Warp& warp, const Op& /*op*/, Mask /*active*/) { warp.block->races.fence(); }

void run_commit_group(Warp& warp, const Op& /*op*/, Mask active) {
  for (int lane = 0; lane < kLanes; ++lane) warp.committed_groups[lane] += active >> lane & 1;
}

// Completes all but the newest `immediate` groups of each thread.
void run_wait_group(Warp& warp, const Op& op, Mask active) {
  std::erase_if(warp.copies, [&](const Warp::Copy& copy) {
    if ((active >> copy.lane & 1) == 0 || warp.committed_groups[copy.lane] - copy.group <= op.immediate)
      return false;
    if (copy.source_bytes == 16) {
      std::memcpy(copy.target, copy.source, 16);
    } else {
      std::fill(std::copy_n(copy.source, copy.source_bytes, copy.target), copy.target + copy.bytes,
                std::byte{});
    }
    return true;
  });
}

// One thread runs at a time and sees every earlier write, so scopes, orders and cache hints change nothing.
void take_hints(Decoder& decoder) {
  decoder.take_any({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"});
  decoder.take_any({"cta", "gpu", "gl", "sys"});
  decoder.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  decoder.take_any(
      {"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  decoder.take_any({"L2::64B", "L2::128B", "L2::256B"});
  decoder.take("nc");
}

template <typename Body>
Handler with_element(const Type& type, const Body& body) {
  const bool extends_sign = type.kind == Type::kSigned;
  if (type.bytes == 1) return extends_sign ? body(int8_t{}) : body(uint8_t{});
  if (type.bytes == 2) return extends_sign ? body(int16_t{}) : body(uint16_t{});
  return with_bits(type, body);
}

void decode_load_or_store(Decoder& decoder, bool is_load) {
  const Type type = decoder.take_type();
  const std::string_view vector = decoder.take_any({"v2", "v4"});
  const auto elements = decoder.elements(is_load ? 0 : 1);
  if (elements.size() != (vector.empty() ? 1U : vector[1] - '0') || elements.size() * type.bytes > 16)
    decoder.refuse();
  const Decoder::Address address = decoder.address(is_load ? 1 : 0, take_space(decoder));
  std::vector<Slot> values;
  for (const Operand& element : elements) {
    values.push_back(is_load ? decoder.destination(element, type.is_wide(), type.kind == Type::kSigned)
                             : decoder.source(element, type.is_wide()));
  }
  const bool is_uniform = address.is_uniform && address.space == Space::kParameter;
  const Handler run = with_element(type, [&]<typename T>(T) -> Handler {
    return !is_load ? run_store<T> : is_uniform ? run_uniform_load<T> : run_load<T>;
  });
  emit_access(decoder, run, address, values).count = values.size();
}

void decode_atomic(Decoder& decoder) {
  const Type type = decoder.take_type();
  if (!type.is_integer()) decoder.refuse("is refused: the sum would depend on the order of the threads");
  if (type.bytes < 4) decoder.refuse();
  if (!decoder.take_any({"release", "acq_rel"}).empty()) decoder.emit(run_fence);
  const bool wide = type.is_wide();
  const size_t first = decoder.opcode() == "atom" ? 1 : 0;
  const Decoder::Address address = decoder.address(first, take_space(decoder));
  const Slot b = decoder.source(first + 1, wide);
  const Slot c = decoder.operand_count() > first + 2 ? decoder.source(first + 2, wide) : b;
  const Slot old = first == 1 ? decoder.destination(0, wide) : decoder.scratch(wide);
  const Handler run = with_bits(type, [&]<typename T>(T) {
    return type.kind == Type::kSigned ? take_atomic<std::make_signed_t<T>>(decoder) : take_atomic<T>(decoder);
  });
  emit_access(decoder, run, address, std::array{old, b, c});
}

void decode_async_copy(Decoder& decoder) {
  if (!decoder.take("async")) decoder.refuse();
  if (decoder.take("commit_group")) {
    decoder.emit(run_commit_group);
  } else if (decoder.take("wait_group")) {
    decoder.emit(run_wait_group).immediate = decoder.operand(0).value;
  } else if (decoder.take("wait_all")) {
    decoder.emit(run_commit_group);
    decoder.emit(run_wait_group);
  } else {
    if (!decoder.take("global") || take_space(decoder) != Space::kShared) decoder.refuse();
    const uint64_t bytes = decoder.operand(2).value;
    if (bytes != 4 && bytes != 8 && bytes != 16) decoder.refuse("copies 4, 8 or 16 bytes");
    Slot source_bytes = decoder.constant(bytes);
    if (decoder.operand_count() > 3 && decoder.is_predicate(3)) {
      source_bytes = decoder.compute(lanewise([](bool ignored, uint32_t all) { return ignored ? 0 : all; }),
                                     {decoder.source(3), source_bytes});
    } else if (decoder.operand_count() > 3) {
      source_bytes = decoder.source(3);
    }
    const Decoder::Address source = decoder.address(1, Space::kGlobal);
    const std::array operands = {source.base, decoder.constant(source.offset, true), source_bytes};
    emit_access(decoder, run_async_copy, decoder.address(0, Space::kShared), operands).count = bytes;
  }
}

void decode_address_conversion(Decoder& decoder) {
  const bool to_space = decoder.take("to");
  const uint64_t window = window_of(take_space(decoder));
  if (!decoder.take("u64")) decoder.refuse();
  const Slot address = decoder.source(1, true);
  decoder.compute(lanewise([](uint64_t a, uint64_t b) { return a + b; }),
                  {address, decoder.constant(to_space ? -window : window, true)},
                  decoder.destination(0, true));
}

}  // namespace

void resolve(Warp& warp, const MemoryAccess& access, Mask active, Pointers& pointers) {
  Addresses addresses;
  if (access.space <= Space::kGlobal) {
    const uint64_t* bases = warp.lanes<uint64_t>(access.base);
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = bases[lane] + access.offset;
  } else {
    const uint32_t* bases = warp.lanes(access.base);
    for (int lane = 0; lane < kLanes; ++lane)
      addresses[lane] = static_cast<uint32_t>(bases[lane] + access.offset);
  }
  Mask misaligned = 0;
  for (int lane = 0; lane < kLanes; ++lane)
    misaligned |= Mask{(addresses[lane] & (access.bytes - 1)) != 0} << lane;
  misaligned &= active;
  if (misaligned != 0) {
    fail(CUDA_ERROR_MISALIGNED_ADDRESS, "address {:#x} is not a multiple of {}",
         addresses[std::countr_zero(misaligned)], access.bytes);
  }

  if (access.space > Space::kGlobal)
    return resolve_array(warp, access, access.space, addresses, active, pointers);
  if (access.space == Space::kGeneric) {
    for (const Space space : {Space::kShared, Space::kLocal, Space::kParameter}) {
      Mask inside = 0;
      for (int lane = 0; lane < kLanes; ++lane)
        inside |= Mask{addresses[lane] >> 32 == window_of(space) >> 32} << lane;
      if ((inside & active) == 0) continue;
      Pointers found;
      resolve_array(warp, access, space, addresses, inside & active, found);
      for_each_lane(inside & active, [&](int lane) { pointers[lane] = found[lane]; });
      active &= ~inside;
    }
  }
  resolve_global(warp, access, addresses, active, pointers);
}

Op& emit_access(Decoder& decoder, Handler run, const Decoder::Address& address,
                std::span<const Slot> operands) {
  Op& op = decoder.emit(run, {address.base});
  op.space = address.space;
  op.immediate = address.offset;
  std::ranges::copy(operands, op.operands.begin() + 1);
  return op;
}

Space take_space(Decoder& decoder) {
  if (!decoder.take_any({"global", "const"}).empty()) return Space::kGlobal;
  if (!decoder.take_any({"shared", "shared::cta"}).empty()) return Space::kShared;
  if (decoder.take("local")) return Space::kLocal;
  return decoder.take("param") ? Space::kParameter : Space::kGeneric;
}

bool decode_memory(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (opcode == "ld" || opcode == "ldu" || opcode == "st") {
    decode_load_or_store(decoder, opcode != "st");
  } else if (opcode == "atom" || opcode == "red") {
    decode_atomic(decoder);
  } else if (opcode == "cp") {
    decode_async_copy(decoder);
  } else if (opcode == "cvta") {
    decode_address_conversion(decoder);
  } else if (opcode == "prefetch") {
    take_space(decoder);
    decoder.take_any({"L1", "L2", "L2::evict_last", "L2::evict_normal"});
  } else if (opcode == "nanosleep") {
    decoder.take_type();
  } else if (opcode == "membar" || opcode == "fence") {
    if (!decoder.take("cta")) decoder.emit(run_fence);
  } else {
    return false;
  }
  take_hints(decoder);
  return true;
}

}  // namespace sluice::emulator
