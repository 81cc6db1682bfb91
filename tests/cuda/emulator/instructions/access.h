// From the addresses of an op to the host's memory.
#pragma once

#include "emulator/instructions/decoder.h"
#include "emulator/machine/counters.h"

namespace sluice::emulator {

struct MemoryAccess {
  Space space;
  Slot base;
  int64_t offset;
  int bytes;  // for each lane; also the alignment that it needs
  Access access;
  int line;
};

// Checks each active lane's alignment and bounds, and counts the access.
void resolve(Warp& warp, const MemoryAccess& access, Mask active, Lanes<std::byte*>& pointers);

// For an op whose address is operands[0] plus `immediate`.
inline void resolve(Warp& warp, const Op& op, int bytes, Access access, Mask active,
                    Lanes<std::byte*>& pointers) {
  resolve(warp, {op.space, op.operands[0], op.immediate, bytes, access, op.line}, active, pointers);
}

// Emits such an op, with `operands` after its address.
Op& emit_access(Decoder& decoder, Handler run, const Decoder::Address& address,
                std::span<const Slot> operands);

Space take_space(Decoder& decoder);

}  // namespace sluice::emulator
