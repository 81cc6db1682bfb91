// A function's structure: scopes, labels, branches and calls.
#include <algorithm>

#include "emulator/instructions/decoder.h"

namespace sluice::emulator {
namespace {

constexpr int kDeepestCall = 32;

void run_trap(Warp& /*warp*/, const Op& /*op*/, Mask active) {
  fail(CUDA_ERROR_LAUNCH_FAILED, "trap in lanes {:#010x}", active);
}

// `immediate` is the local address of __assertfail's first argument, which is the asserted text.
void run_failed_assertion(Warp& warp, const Op& op, Mask active) {
  const int lane = std::countr_zero(active);
  const uint64_t text =
      *reinterpret_cast<uint64_t*>(&warp.local[warp.local.size() / kLanes * lane + op.immediate]);
  Allocation& holder = warp.block->global.holding(text, 1, CUDA_ERROR_ASSERT);
  const uint64_t bytes = holder.address() + holder.bytes() - text;
  const std::string_view rest(reinterpret_cast<const char*>(holder.range(text, bytes)), bytes);
  fail(CUDA_ERROR_ASSERT, "assertion `{}` failed in lane {}", rest.substr(0, rest.find('\0')), lane);
}

}  // namespace

std::vector<uint32_t> parameter_offsets(const Function& kernel) {
  std::vector<uint32_t> offsets = {0};
  for (const Variable& parameter : kernel.parameters) {
    offsets.back() = round_up(offsets.back(), parameter.alignment);
    offsets.push_back(offsets.back() + parameter.bytes);
  }
  return offsets;
}

Program decode_kernel(const ModuleSyntax& module, const Function& kernel, const GlobalAddresses& globals) {
  return Decoder(module, globals).decode(kernel);
}

Program Decoder::decode(const Function& kernel) {
  program_.name = kernel.name;
  const std::vector<uint32_t> offsets = parameter_offsets(kernel);
  Scope parameters;
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    parameters[kernel.parameters[i].name] = {Symbol::kVariable, Space::kParameter, offsets[i]};
  }
  decode_function(kernel, std::move(parameters));
  program_.ops.push_back({.control = Control::kExit});

  for (Op& op : program_.ops) {
    if (op.control == Control::kBranch) op.immediate = label_ops_[op.immediate];
  }
  program_.shared_bytes = round_up(program_.shared_bytes, dynamic_alignment_);
  program_.local_bytes = round_up(program_.local_bytes, 16);
  allocate_slots(program_, registers_);
  rank_ops(program_);
  return std::move(program_);
}

void Decoder::decode_function(const Function& function, Scope parameters) {
  std::vector<Scope> caller_scopes = std::exchange(scopes_, {});
  const uint64_t caller_return = std::exchange(return_label_, new_label());
  const Statement* call = statement_;
  scopes_.push_back(std::move(parameters));
  decode_scope(parse_body(function));
  place_label(return_label_);
  scopes_ = std::move(caller_scopes);
  return_label_ = caller_return;
  statement_ = call;
}

void Decoder::decode_scope(const std::vector<Statement>& statements) {
  scopes_.emplace_back();
  for (const Statement& statement : statements) {
    if (statement.kind != Statement::kLabel) continue;
    scopes_.back()[statement.word] = {.kind = Symbol::kLabel, .value = new_label(), .statement = &statement};
  }
  for (const Statement& statement : statements) {
    statement_ = &statement;
    switch (statement.kind) {
      case Statement::kInstruction:
        decode_instruction(statement);
        break;
      case Statement::kLabel:
        place_label(find(statement.word).value);
        break;
      case Statement::kScope:
        decode_scope(statement.body);
        break;
      case Statement::kDeclaration:
        for (const Variable& variable : statement.variables)
          scopes_.back()[variable.name] = declare(variable);
    }
  }
  scopes_.pop_back();
}

uint64_t Decoder::new_label() {
  label_ops_.push_back(0);
  return label_ops_.size() - 1;
}

void Decoder::place_label(uint64_t label) {
  label_ops_[label] = program_.ops.size();
  program_.ops.push_back(
      {.line = program_.ops.empty() ? 0 : program_.ops.back().line, .control = Control::kLabel});
  ++region_;
}

void Decoder::decode_instruction(const Statement& statement) {
  modifiers_ = split_at_dots(statement.word);
  opcode_ = modifiers_.front();
  modifiers_.erase(modifiers_.begin());
  first_op_ = program_.ops.size();
  scratch_used_ = {};
  guard_ = kNoSlot;
  if (!statement.guard.name.empty()) guard_ = use(find(statement.guard, Symbol::kRegister).value, false);

  if (!(decode_control() || decode_move(*this) || decode_memory(*this) || decode_conversion(*this) ||
        decode_comparison(*this) || decode_collective(*this) || decode_matrix(*this))) {
    const Type type = take_type();
    if (!(type.kind == Type::kFloat ? decode_float(*this, type) : decode_integer(*this, type))) refuse();
  }
  if (!modifiers_.empty()) refuse(fmt::format("is not emulated with .{}", modifiers_.front()));
  for (const auto& [from, to, is_signed] : std::exchange(extensions_, {})) {
    compute(is_signed ? lanewise([](int32_t a) { return int64_t{a}; })
                      : lanewise([](uint32_t a) { return uint64_t{a}; }),
            {from}, to);
  }
}

bool Decoder::decode_control() {
  if (opcode_ == "bra") {
    emit(Control::kBranch).immediate = find(operand(0), Symbol::kLabel).value;
  } else if (opcode_ == "brx" && take("idx") && guard_ == kNoSlot) {
    const Slot index = source(0);
    for (uint32_t i = 0; const Operand& target : find(operand(1), Symbol::kLabel).statement->operands) {
      const Slot chosen =
          compute(lanewise([](uint32_t a, uint32_t b) { return a == b; }), {index, constant(i++)});
      Op& branch = emit(Control::kBranch);
      branch.guard = chosen;
      branch.immediate = find(target, Symbol::kLabel).value;
    }
    emit(run_trap);
  } else if (opcode_ == "ret" && call_depth_ > 0) {
    emit(Control::kBranch).immediate = return_label_;
  } else if (opcode_ == "ret" || opcode_ == "exit") {
    emit(Control::kExit);
  } else if (opcode_ == "trap") {
    emit(run_trap);
  } else if (opcode_ == "call") {
    decode_call();
  } else {
    return false;
  }
  take("uni");
  return true;
}

void Decoder::decode_call() {
  take("uni");
  if (guard_ != kNoSlot || !modifiers_.empty()) refuse();
  const size_t name_index = operand(0).kind == Operand::kList ? 1 : 0;
  const std::string_view name = operand(name_index).name;
  if (name == "__assertfail") {
    emit(run_failed_assertion).immediate = find(elements(1).front(), Symbol::kVariable).value;
    return;
  }
  const auto callee = module_.functions.find(name);
  if (callee == module_.functions.end()) refuse(fmt::format("of {} is not emulated", name));
  if (call_depth_ == kDeepestCall) refuse("is not emulated with recursion");

  // The callee's parameters are other names for the caller's arguments.
  Scope parameters;
  const auto bind = [&](const std::vector<Variable>& formal, size_t index) {
    if (formal.empty()) return;
    if (formal.size() != elements(index).size()) refuse("has the wrong number of arguments");
    for (size_t i = 0; i < formal.size(); ++i) {
      parameters[formal[i].name] = find(elements(index)[i], Symbol::kVariable);
    }
  };
  bind(callee->second.results, 0);
  bind(callee->second.parameters, name_index + 1);
  ++call_depth_;
  decode_function(callee->second, std::move(parameters));
  --call_depth_;
}

void allocate_slots(Program& program, const std::vector<VirtualRegister>& registers) {
  std::vector<size_t> last_op(registers.size());
  for (size_t at = 0; at < program.ops.size(); ++at) {
    last_op[program.ops[at].guard] = at;
    for (const Slot name : program.ops[at].operands) last_op[name] = at;
  }

  // Wide and narrow registers lay their lanes out differently, so they never share a slot.
  std::array<std::vector<Slot>, 2> vacant;
  std::vector<Slot> slots(registers.size(), kNoSlot);
  program.slots = 1;
  const auto assign = [&](Slot& name) {
    if (name != kNoSlot && slots[name] == kNoSlot) {
      const VirtualRegister& named = registers[name];
      if (named.is_temporary && !vacant[named.wide].empty()) {
        slots[name] = vacant[named.wide].back();
        vacant[named.wide].pop_back();
      } else {
        slots[name] = program.slots;
        program.slots += named.wide ? 2 : 1;
      }
    }
    name = slots[name];
  };
  for (size_t at = 0; at < program.ops.size(); ++at) {
    Op& op = program.ops[at];
    const Op before = op;
    assign(op.guard);
    for (Slot& name : op.operands) assign(name);
    const auto release = [&](Slot name) {
      if (!registers[name].is_temporary || last_op[name] != at) return;
      vacant[registers[name].wide].push_back(slots[name]);
      last_op[name] = SIZE_MAX;
    };
    release(before.guard);
    std::ranges::for_each(before.operands, release);
  }
  for (Program::Constant& constant : program.constants) assign(constant.slot);
  for (Program::SpecialRegister& special : program.specials) assign(special.slot);
  require(program.slots <= UINT16_MAX, CUDA_ERROR_INVALID_PTX,
          "kernel {} needs more registers than the emulator has", program.name);
}

// nvcc moves unlikely code to a function's end, so the text's order would let lanes run past the point where
// their branches join. Reverse postorder puts that point after both branches.
void rank_ops(Program& program) {
  const auto count = static_cast<uint32_t>(program.ops.size());
  program.ranks.assign(count, 0);
  std::vector<bool> seen(count);
  std::vector<uint32_t> stack = {0};
  seen[0] = true;
  for (uint32_t rank = count; !stack.empty();) {
    const uint32_t at = stack.back();
    const Op& op = program.ops[at];
    const bool leaves = op.control == Control::kBranch || op.control == Control::kExit;
    // Visiting the later successor first keeps the text's order where that will do.
    uint32_t next = 0;
    if ((!leaves || op.guard != kNoSlot) && !seen[at + 1]) next = at + 1;
    if (op.control == Control::kBranch && !seen[op.immediate]) next = std::max<uint32_t>(next, op.immediate);
    if (next == 0) {
      program.ranks[at] = --rank;
      stack.pop_back();
    } else {
      seen[next] = true;
      stack.push_back(next);
    }
  }
}

}  // namespace sluice::emulator
