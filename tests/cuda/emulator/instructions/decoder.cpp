// Names, modifiers and operands.
#include "emulator/instructions/decoder.h"

#include <algorithm>

namespace sluice::emulator {
namespace {

// In the order of `Special`.
constexpr std::string_view kSpecialNames[] = {
    "%tid.x",       "%tid.y",       "%tid.z",       "%ntid.x",      "%ntid.y",
    "%ntid.z",      "%ctaid.x",     "%ctaid.y",     "%ctaid.z",     "%nctaid.x",
    "%nctaid.y",    "%nctaid.z",    "%laneid",      "%warpid",      "%lanemask_lt",
    "%lanemask_le", "%lanemask_eq", "%lanemask_ge", "%lanemask_gt", "%dynamic_smem_size"};

// Stands for the address of dynamic shared memory, which is known only when all static variables are.
constexpr uint64_t kDynamicShared = 0;

}  // namespace

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::string_view Decoder::take_any(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (take(modifier)) return modifier;
  }
  return {};
}

Type Decoder::take_type() {
  for (const std::string_view modifier : modifiers_) {
    const Type type = find_type(modifier);
    if (type.kind != Type::kNone && take(modifier)) return type;
  }
  refuse();
}

const Operand& Decoder::operand(size_t index) const {
  if (index >= operand_count()) refuse("has too few operands");
  return statement_->operands[index];
}

std::span<const Operand> Decoder::elements(size_t index) const {
  const Operand& whole = operand(index);
  return whole.kind == Operand::kList ? std::span(whole.elements) : std::span(&whole, 1);
}

bool Decoder::is_predicate(size_t index) {
  return operand(index).kind == Operand::kName && find(operand(index).name).type.kind == Type::kPredicate;
}

void Decoder::refuse(std::string_view why) const {
  fail(CUDA_ERROR_INVALID_PTX, "kernel {}, line {}: {} {}", program_.name, statement_->line, statement_->word,
       why);
}

Decoder::Symbol Decoder::declare(const Variable& variable) {
  const auto append = [&](uint32_t& used) {
    const uint32_t start = round_up(used, variable.alignment);
    used = start + variable.bytes;
    return start;
  };
  if (variable.space == "reg") {
    if (variable.numbered) return {.kind = Symbol::kNumberedRegisters, .type = variable.type};
    return {.kind = Symbol::kRegister, .value = new_register(variable.type.is_wide()), .type = variable.type};
  }
  // The arguments of a call are in local memory.
  if (variable.space == "local" || variable.space == "param") {
    return {Symbol::kVariable, Space::kLocal, append(program_.local_bytes)};
  }
  if (variable.space != "shared") {
    if (!globals_.contains(variable.name)) refuse("declares a global variable inside a function");
    return {Symbol::kVariable, Space::kGlobal, globals_.at(variable.name)};
  }
  if (variable.bytes == 0) {
    dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
    return {Symbol::kVariable, Space::kShared, kDynamicShared};
  }
  const auto [entry, is_new] = shared_addresses_.try_emplace(variable.name);
  if (is_new) entry->second = kSharedBase + append(program_.shared_bytes);
  return {Symbol::kVariable, Space::kShared, entry->second};
}

Decoder::Symbol Decoder::find(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    const auto found = scope->find(name);
    if (found != scope->end() && found->second.kind != Symbol::kNumberedRegisters) return found->second;
    const auto family = scope->find(stem);
    if (family == scope->end() || family->second.kind != Symbol::kNumberedRegisters) continue;
    const Symbol member = declare({.space = "reg", .type = family->second.type});
    return (*scope)[name] = member;
  }
  if (const auto* known = std::ranges::find(kSpecialNames, name); known != std::end(kSpecialNames)) {
    return {.kind = Symbol::kRegister, .value = special(static_cast<Special>(known - kSpecialNames))};
  }
  if (name == "WARP_SZ") return {.kind = Symbol::kRegister, .value = constant(kLanes)};
  const auto variable = module_.variables.find(name);
  if (variable == module_.variables.end()) refuse(fmt::format("uses {}, which is unknown", name));
  return declare(variable->second);
}

Decoder::Symbol Decoder::find(const Operand& operand, Symbol::Kind kind) {
  if (operand.kind != Operand::kName) refuse("has an operand of the wrong kind");
  const Symbol symbol = find(operand.name);
  if (symbol.kind != kind) refuse(fmt::format("cannot take {}", operand.name));
  return symbol;
}

Slot Decoder::new_register(bool wide) {
  if (registers_.size() > UINT16_MAX) refuse("needs more registers than the emulator has");
  registers_.push_back({.wide = wide});
  return registers_.size() - 1;
}

Slot Decoder::use(Slot slot, bool is_write) {
  VirtualRegister& used = registers_[slot];
  if (used.region < 0) {
    used = {used.wide, is_write && guard_ == kNoSlot, region_, first_op_};
  } else if (used.region != region_ || (used.first_op == first_op_ && !is_write)) {
    used.is_temporary = false;
  }
  return slot;
}

Slot Decoder::special(Special which) {
  const auto found = std::ranges::find(program_.specials, which, &Program::SpecialRegister::which);
  if (found != program_.specials.end()) return found->slot;
  program_.specials.push_back({use(new_register(false), false), which});
  return program_.specials.back().slot;
}

Slot Decoder::constant(uint64_t value, bool wide) {
  if (!wide) value &= UINT32_MAX;
  Slot& slot = constants_[{value, wide}];
  if (slot == kNoSlot) {
    slot = use(new_register(wide), false);
    program_.constants.push_back({slot, wide, value});
  }
  return slot;
}

Slot Decoder::scratch(bool wide) {
  if (scratch_used_[wide] == scratch_[wide].size()) scratch_[wide].push_back(new_register(wide));
  return scratch_[wide][scratch_used_[wide]++];
}

Slot Decoder::carry() {
  if (carry_ == kNoSlot) carry_ = new_register(false);
  return carry_;
}

Slot Decoder::source(const Operand& operand, bool wide) {
  if (operand.kind == Operand::kList) refuse("cannot take a vector there");
  if (operand.name.empty()) return constant(operand.bits(wide), wide);
  const Symbol symbol = find(operand.name);
  const int64_t offset = operand.kind == Operand::kName ? operand.value : 0;
  if (symbol.kind == Symbol::kVariable) {
    if (symbol.space != Space::kShared || symbol.value != kDynamicShared) {
      return constant(symbol.value + offset, wide);
    }
    const Slot base = special(Special::kDynamicSharedBase);
    return compute(wide ? lanewise([](uint32_t a, uint32_t b) { return uint64_t{a + b}; })
                        : lanewise([](uint32_t a, uint32_t b) { return a + b; }),
                   {base, constant(offset)});
  }
  if (symbol.kind != Symbol::kRegister || offset != 0) refuse(fmt::format("cannot read {}", operand.name));
  const Slot slot = use(symbol.value, false);
  if (operand.negated) return compute(lanewise([](bool p) { return !p; }), {slot});
  if (registers_[slot].wide == wide) return slot;
  if (wide) refuse(fmt::format("needs 64 bits in {}", operand.name));
  return compute(lanewise([](uint64_t a) { return static_cast<uint32_t>(a); }), {slot});
}

Slot Decoder::destination(const Operand& operand, bool wide, bool is_signed) {
  if (operand.name == "_") return scratch(wide);
  const Slot slot = use(find(operand, Symbol::kRegister).value, true);
  if (registers_[slot].wide == wide) return slot;
  if (wide) refuse(fmt::format("needs 64 bits in {}", operand.name));
  extensions_.push_back({scratch(), slot, is_signed});
  return extensions_.back().from;
}

Decoder::Address Decoder::address(size_t index, Space space) {
  const Operand& written = operand(index);
  if (written.kind != Operand::kAddress || written.name.empty()) refuse("needs a register or a variable");
  const Symbol symbol = find(written.name);
  const bool is_variable = symbol.kind == Symbol::kVariable;
  if (is_variable) space = symbol.space;
  return {space, source(written, space <= Space::kGlobal), static_cast<int64_t>(written.value), is_variable};
}

Op& Decoder::emit(Handler run, std::initializer_list<Slot> operands) {
  Op op{.run = run, .line = statement_->line, .guard_negated = statement_->guard.negated, .guard = guard_};
  std::ranges::copy(operands, op.operands.begin());
  return program_.ops.emplace_back(op);
}

Op& Decoder::emit(Control control, std::initializer_list<Slot> operands) {
  Op& op = emit(Handler{}, operands);
  op.control = control;
  return op;
}

void Decoder::apply(const Operation& operation) {
  if (operand_count() != operation.arity + 1U) refuse("has the wrong number of operands");
  decltype(Op::operands) slots{};
  for (int i = 1; i <= operation.arity; ++i) slots[i] = source(i, operation.wide >> i & 1);
  slots[0] = destination(0, operation.wide & 1);
  emit(operation.run).operands = slots;
}

Slot Decoder::compute(const Operation& operation, std::initializer_list<Slot> sources, Slot result) {
  if (result == kNoSlot) result = scratch(operation.wide & 1);
  std::ranges::copy(sources, emit(operation.run, {result}).operands.begin() + 1);
  return result;
}

void Decoder::copy(Slot from, Slot to) {
  compute(
      registers_[to].wide ? lanewise([](uint64_t a) { return a; }) : lanewise([](uint32_t a) { return a; }),
      {from}, to);
}

}  // namespace sluice::emulator
