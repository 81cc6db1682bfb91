// Turns a kernel's PTX into a Program. The files beside this one say what each instruction means.
#pragma once

#include <initializer_list>
#include <unordered_map>
#include <utility>

#include "emulator/machine/warp.h"
#include "emulator/ptx/syntax.h"

namespace sluice::emulator {

using GlobalAddresses = std::map<std::string_view, uint64_t>;

// Refuses an instruction or modifier that it does not know, wherever in the kernel it stands.
Program decode_kernel(const ModuleSyntax& module, const Function& kernel, const GlobalAddresses& globals);

// Where each of a kernel's parameters starts, and then where the last one ends.
std::vector<uint32_t> parameter_offsets(const Function& kernel);

// A handler, and which of its operands have 64 bits: bit 0 for the result, then one for each source.
struct Operation {
  Handler run;
  int arity;
  uint32_t wide;
};

template <typename F, typename Signature = decltype(+F{})>
struct Lanewise;

template <typename F, typename Result, typename... Args>
struct Lanewise<F, Result (*)(Args...)> {
  template <size_t... kIndex>
  static void run(Warp& warp, const Op& op, Mask active) {
    const void* const sources[] = {warp.lanes(op.operands[kIndex + 1])...};
    Lanes<Bits<Result>> results;
    for (int lane = 0; lane < kLanes; ++lane) {
      results[lane] = to_bits(F{}(from_bits<Args>(static_cast<const Bits<Args>*>(sources[kIndex])[lane])...));
    }
    warp.write(op.operands[0], results, active);
  }

  template <size_t... kIndex>
  static constexpr Operation operation(std::index_sequence<kIndex...> /*indices*/) {
    return {run<kIndex...>, sizeof...(Args),
            (uint32_t{sizeof(Result) == 8} | ... | (uint32_t{sizeof(Args) == 8} << (kIndex + 1)))};
  }
  using Indices = std::index_sequence_for<Args...>;
};

// Applies a lambda without captures in every lane. The loop ignores the mask, so that it vectorises, and the
// lambda must therefore be harmless on any input.
template <typename F>
Operation lanewise(F /*function*/) {
  return Lanewise<F>::operation(typename Lanewise<F>::Indices{});
}

// Calls `body` with a value of the C++ type for an integer type of 16 bits or more.
template <typename Body>
auto with_integer(const Type& type, const Body& body) {
  const bool is_signed = type.kind == Type::kSigned;
  if (type.bytes == 8) return is_signed ? body(int64_t{}) : body(uint64_t{});
  if (type.bytes == 4) return is_signed ? body(int32_t{}) : body(uint32_t{});
  return is_signed ? body(int16_t{}) : body(uint16_t{});
}

// The same, where neither the sign nor the bits above a narrow value matter.
template <typename Body>
auto with_bits(const Type& type, const Body& body) {
  return type.is_wide() ? body(uint64_t{}) : body(uint32_t{});
}

// Until allocate_slots() has run, a Slot is an index into a list of these.
struct VirtualRegister {
  bool wide = false;
  // Written and then read with no label between, so that others may have its slot before and after.
  bool is_temporary = false;
  int region = -1;  // the number of labels before its first use
  uint32_t first_op = 0;
};

// A warp's registers fit in the CPU's cache only if temporaries share slots: nvcc names thousands.
void allocate_slots(Program& program, const std::vector<VirtualRegister>& registers);
void rank_ops(Program& program);

class Decoder {
 public:
  Decoder(const ModuleSyntax& module, const GlobalAddresses& globals) : module_(module), globals_(globals) {}
  Program decode(const Function& kernel);

  // The instruction at hand. Each of its modifiers must be taken.
  std::string_view opcode() const { return opcode_; }
  bool take(std::string_view modifier);
  std::string_view take_any(std::initializer_list<std::string_view> modifiers);  // empty if it has none
  Type take_type();
  bool is_guarded() const { return guard_ != kNoSlot; }
  size_t operand_count() const { return statement_->operands.size(); }
  const Operand& operand(size_t index) const;
  // The registers of a vector, or else the operand alone.
  std::span<const Operand> elements(size_t index) const;
  bool is_predicate(size_t index);
  [[noreturn]] void refuse(std::string_view why = "is not emulated") const;

  // A 64-bit register may stand for a narrower operand: it is truncated, or extended after the instruction.
  Slot source(const Operand& operand, bool wide = false);
  Slot source(size_t index, bool wide = false) { return source(operand(index), wide); }
  Slot destination(const Operand& operand, bool wide = false, bool is_signed = false);
  Slot destination(size_t index, bool wide = false) { return destination(operand(index), wide); }
  Slot constant(uint64_t value, bool wide = false);
  Slot scratch(bool wide = false);  // lasts until the end of the instruction
  Slot carry();

  // An address is the value in `base` plus `offset`. The base has 64 bits if the space is generic or global.
  struct Address {
    Space space;
    Slot base;
    int64_t offset;
    bool is_uniform;
  };
  Address address(size_t index, Space space);

  Op& emit(Handler run, std::initializer_list<Slot> operands = {});
  Op& emit(Control control, std::initializer_list<Slot> operands = {});
  // The whole instruction is this operation, on its operands in order.
  void apply(const Operation& operation);
  // One step of an instruction. Returns the result's slot, which is scratch unless it is given.
  Slot compute(const Operation& operation, std::initializer_list<Slot> sources, Slot result = kNoSlot);
  void copy(Slot from, Slot to);

 private:
  struct Symbol {
    enum Kind { kRegister, kNumberedRegisters, kVariable, kLabel };

    Kind kind;
    Space space = Space::kGeneric;
    uint64_t value = 0;                    // a slot, an address, or the label's number
    Type type;                             // of a register
    const Statement* statement = nullptr;  // of a label
  };
  using Scope = std::unordered_map<std::string_view, Symbol>;

  // In control.cpp.
  void decode_function(const Function& function, Scope parameters);
  void decode_scope(const std::vector<Statement>& statements);
  void decode_instruction(const Statement& statement);
  bool decode_control();
  void decode_call();
  void place_label(uint64_t label);
  uint64_t new_label();

  Symbol declare(const Variable& variable);
  Symbol find(std::string_view name);
  Symbol find(const Operand& operand, Symbol::Kind kind);
  Slot special(Special which);
  Slot new_register(bool wide);
  Slot use(Slot slot, bool is_write);

  const ModuleSyntax& module_;
  const GlobalAddresses& globals_;
  Program program_;
  std::vector<VirtualRegister> registers_{1};  // the first is kNoSlot
  std::map<std::pair<uint64_t, bool>, Slot> constants_;
  std::map<std::string_view, uint32_t> shared_addresses_;
  uint32_t dynamic_alignment_ = 1;
  std::vector<uint32_t> label_ops_;
  int region_ = 0;
  Slot carry_ = kNoSlot;

  // Calls are inlined. These are of the innermost function.
  std::vector<Scope> scopes_;
  uint64_t return_label_ = 0;
  int call_depth_ = 0;

  const Statement* statement_ = nullptr;
  std::string_view opcode_;
  std::vector<std::string_view> modifiers_;
  uint32_t first_op_ = 0;
  Slot guard_ = kNoSlot;
  std::array<std::vector<Slot>, 2> scratch_;  // narrow and wide
  std::array<size_t, 2> scratch_used_{};
  struct Extension {
    Slot from, to;
    bool is_signed;
  };
  std::vector<Extension> extensions_;
};

// Each returns false if the opcode is not one of its own.
bool decode_integer(Decoder& decoder, const Type& type);
bool decode_float(Decoder& decoder, const Type& type);
bool decode_move(Decoder& decoder);
bool decode_conversion(Decoder& decoder);
bool decode_comparison(Decoder& decoder);
bool decode_memory(Decoder& decoder);
bool decode_collective(Decoder& decoder);
bool decode_matrix(Decoder& decoder);

}  // namespace sluice::emulator
