// PTX as it is written. Every string_view here points into the module's text.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

namespace sluice::emulator {

struct Type {
  enum Kind { kNone, kBits, kUnsigned, kSigned, kFloat, kPredicate };

  std::string_view name;
  Kind kind = kNone;
  int bytes = 0;

  bool is_wide() const { return bytes == 8; }
  bool is_integer() const { return kind == kBits || kind == kUnsigned || kind == kSigned; }
};

// Its kind is kNone if there is no such type.
Type find_type(std::string_view name);

// The parts of `ld.global.f32` or `.reg.b32`, without the dots.
std::vector<std::string_view> split_at_dots(std::string_view word);

struct Operand {
  enum Kind { kName, kInteger, kFloat, kDouble, kAddress, kList };

  Kind kind = kName;
  std::string_view name;  // a register or symbol; of an address, its base if it has one
  uint64_t value = 0;     // the bits of a number, or the offset from `name`
  bool negated = false;
  std::vector<Operand> elements;  // of `{a, b}`, `(a, b)` or `a|b`

  // A number's bits, as an operand of 8 bytes or of fewer.
  uint64_t bits(bool wide) const;
};

struct Variable {
  std::string_view name;
  std::string_view space;  // reg, param, local, shared, const or global
  Type type;
  uint32_t alignment = 0;
  uint64_t bytes = 0;     // 0 for dynamic shared memory
  bool numbered = false;  // `%r<9>` declares %r0 to %r8
  std::vector<Operand> initializer;
};

struct Statement {
  enum Kind { kInstruction, kLabel, kDeclaration, kScope };

  Kind kind = kInstruction;
  int line = 0;
  std::string_view word;          // the opcode with its modifiers, or the label
  Operand guard;                  // has no name if there is none
  std::vector<Operand> operands;  // of a label, its `.branchtargets`
  std::vector<Variable> variables;
  std::vector<Statement> body;
};

struct Function {
  std::string_view name;
  bool is_kernel = false;
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  uint32_t max_threads = 0;                    // `.maxntid`, from __launch_bounds__
  std::array<uint32_t, 3> required_threads{};  // `.reqntid`
  std::string_view body;
  int line = 0;
};

struct ModuleSyntax {
  int architecture = 0;
  std::map<std::string_view, Function> functions;  // those with a body
  std::map<std::string_view, Variable> variables;
};

// Leaves the bodies as text, since a run uses few of a module's kernels.
ModuleSyntax parse_module(std::string_view text);
std::vector<Statement> parse_body(const Function& function);

}  // namespace sluice::emulator
