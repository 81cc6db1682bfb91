#include "emulator/ptx/syntax.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>

#include "emulator/error.h"

namespace sluice::emulator {
namespace {

constexpr Type kTypes[] = {
    {"b32", Type::kBits, 4},     {"s32", Type::kSigned, 4},     {"u32", Type::kUnsigned, 4},
    {"b64", Type::kBits, 8},     {"s64", Type::kSigned, 8},     {"u64", Type::kUnsigned, 8},
    {"b16", Type::kBits, 2},     {"s16", Type::kSigned, 2},     {"u16", Type::kUnsigned, 2},
    {"b8", Type::kBits, 1},      {"s8", Type::kSigned, 1},      {"u8", Type::kUnsigned, 1},
    {"f32", Type::kFloat, 4},    {"f64", Type::kFloat, 8},      {"tf32", Type::kFloat, 4},
    {"f16", Type::kFloat, 2},    {"f16x2", Type::kFloat, 4},    {"bf16", Type::kFloat, 2},
    {"bf16x2", Type::kFloat, 4}, {"e4m3", Type::kFloat, 1},     {"e4m3x2", Type::kFloat, 2},
    {"e5m2x2", Type::kFloat, 2}, {"pred", Type::kPredicate, 4},
};

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_in_word(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' || c == '%' || c == '.';
}
bool is_space_name(std::string_view word) {
  return word == "reg" || word == "param" || word == "local" || word == "shared" || word == "const" ||
         word == "global";
}

class Parser {
 public:
  Parser(std::string_view text, int line) : text_(text), line_(line) { next(); }

  ModuleSyntax module() {
    ModuleSyntax module;
    while (!token_.empty()) {
      if (accept(".target")) {
        if (!token_.starts_with("sm_")) unexpected();
        std::from_chars(token_.data() + 3, token_.data() + token_.size(), module.architecture);
        skip_line();
      } else if (accept(".address_size")) {
        expect("64");
      } else if (token_ == ".version" || token_ == ".file") {
        skip_line();
      } else if (accept(".section")) {
        next();
        skip_braces();
      } else if (token_ == ".visible" || token_ == ".extern" || token_ == ".weak") {
        next();
      } else if (token_ == ".entry" || token_ == ".func") {
        Function parsed = function();
        if (!parsed.body.empty()) module.functions[parsed.name] = std::move(parsed);
      } else {
        for (Variable& variable : declaration()) module.variables[variable.name] = std::move(variable);
      }
    }
    require(module.architecture != 0, CUDA_ERROR_INVALID_PTX, "the PTX has no .target");
    return module;
  }

  std::vector<Statement> scope() {
    std::vector<Statement> statements;
    expect("{");
    while (!accept("}")) {
      if (token_ == ".loc" || token_ == ".pragma") {
        skip_line();
      } else if (!accept(";")) {
        statements.push_back(statement());
      }
    }
    return statements;
  }

 private:
  Function function() {
    Function function{.is_kernel = next() == ".entry"};
    if (token_ == "(") function.results = parameters();
    function.name = next();
    if (token_ == "(") function.parameters = parameters();
    while (token_.starts_with('.')) {
      if (accept(".maxntid")) {
        const auto [x, y, z] = dimensions();
        function.max_threads = x * y * z;
      } else if (accept(".reqntid")) {
        function.required_threads = dimensions();
      } else if (accept(".minnctapersm") || accept(".maxnreg")) {
        number();
      } else {
        expect(".noreturn");
      }
    }
    function.line = line_;
    if (!accept(";")) function.body = skip_braces();
    return function;
  }

  std::array<uint32_t, 3> dimensions() {
    std::array<uint32_t, 3> sizes = {1, 1, 1};
    for (uint32_t& size : sizes) {
      size = number().value;
      if (!accept(",")) break;
    }
    return sizes;
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> list;
    expect("(");
    while (!accept(")")) {
      list.push_back(declarator(specifiers()));
      accept(",");
    }
    return list;
  }

  std::vector<Variable> declaration() {
    const Variable common = specifiers();
    std::vector<Variable> list;
    do list.push_back(declarator(common));
    while (accept(","));
    expect(";");
    return list;
  }

  Variable specifiers() {
    Variable variable;
    bool is_pointer = false;  // what follows `.ptr` describes the pointee
    while (token_.starts_with('.')) {
      for (const std::string_view word : split_at_dots(next())) {
        if (word == "ptr") {
          is_pointer = true;
        } else if (word == "align") {
          const uint64_t alignment = number().value;
          if (!is_pointer) variable.alignment = alignment;
        } else if (is_space_name(word)) {
          if (!is_pointer) variable.space = word;
        } else {
          variable.type = find_type(word);
          require(variable.type.kind != Type::kNone, CUDA_ERROR_INVALID_PTX, "line {}: .{} is not emulated",
                  line_, word);
        }
      }
    }
    if (variable.space.empty() || variable.type.kind == Type::kNone) unexpected();
    variable.bytes = variable.type.bytes;
    variable.alignment = std::max<uint32_t>(variable.alignment, variable.type.bytes);
    return variable;
  }

  Variable declarator(Variable variable) {
    variable.name = next();
    if (accept("<")) {
      variable.numbered = true;
      number();
      expect(">");
    }
    while (accept("[")) {
      variable.bytes *= token_ == "]" ? 0 : number().value;
      expect("]");
    }
    if (accept("=")) variable.initializer = accept("{") ? operands("}") : std::vector{operand()};
    return variable;
  }

  Statement statement() {
    Statement statement{.line = line_};
    if (token_ == "{") {
      statement.kind = Statement::kScope;
      statement.body = scope();
    } else if (token_.starts_with('.')) {
      statement.kind = Statement::kDeclaration;
      statement.variables = declaration();
    } else {
      if (accept("@")) {
        statement.guard.negated = accept("!");
        statement.guard.name = next();
      }
      statement.word = name();
      if (accept(":")) statement.kind = Statement::kLabel;
      if (statement.kind != Statement::kLabel || accept(".branchtargets")) statement.operands = operands(";");
    }
    return statement;
  }

  std::vector<Operand> operands(std::string_view end) {
    std::vector<Operand> list;
    while (!accept(end)) {
      if (!list.empty()) expect(",");
      list.push_back(operand());
      if (accept("|")) list.back() = {.kind = Operand::kList, .elements = {list.back(), operand()}};
    }
    return list;
  }

  Operand operand() {
    if (accept("{")) return {.kind = Operand::kList, .elements = operands("}")};
    if (accept("(")) return {.kind = Operand::kList, .elements = operands(")")};
    if (accept("[")) {
      Operand address = operand();
      address.kind = Operand::kAddress;
      expect("]");
      return address;
    }
    if (token_ == "-" || (!token_.empty() && is_digit(token_[0]))) return number();
    Operand named{.negated = accept("!")};
    named.name = name();
    // A global variable's generic address is its address.
    if (named.name == "generic" && accept("(")) {
      named.name = name();
      expect(")");
    }
    if (accept("+") || token_ == "-") named.value = number().value;
    return named;
  }

  Operand number() {
    const bool negative = accept("-");
    std::string_view digits = token_;
    if (digits.ends_with('U')) digits.remove_suffix(1);
    const char prefix = digits.size() > 1 && digits[0] == '0' ? std::tolower(digits[1]) : '\0';
    const bool hexadecimal = prefix == 'x' || prefix == 'f' || prefix == 'd';
    const int base = hexadecimal ? 16 : prefix == 'b' ? 2 : is_digit(prefix) ? 8 : 10;
    const char* begin = digits.data();
    const char* end = begin + digits.size();
    const char* first = begin + (hexadecimal || base == 2 ? 2 : 0);

    Operand number{.kind = prefix == 'f'   ? Operand::kFloat
                           : prefix == 'd' ? Operand::kDouble
                                           : Operand::kInteger};
    if (std::from_chars(first, end, number.value, base).ptr != end || digits.empty()) {
      double decimal = 0;
      if (digits.empty() || std::from_chars(begin, end, decimal).ptr != end) unexpected();
      number = {.kind = Operand::kDouble, .value = std::bit_cast<uint64_t>(decimal)};
    }
    if (negative && number.kind == Operand::kInteger) number.value = -number.value;
    if (negative && number.kind == Operand::kFloat) number.value ^= uint64_t{1} << 31;
    if (negative && number.kind == Operand::kDouble) number.value ^= uint64_t{1} << 63;
    next();
    return number;
  }

  std::string_view name() {
    if (token_.empty() || !is_in_word(token_[0])) unexpected();
    return next();
  }

  // Returns the current token, and reads another. The token is empty at the end of the text.
  std::string_view next() {
    skip_blanks();
    const size_t start = at_;
    while (at_ < text_.size() && (is_in_word(text_[at_]) || looking_at("::")))
      at_ += text_[at_] == ':' ? 2 : 1;
    if (at_ == start && at_ < text_.size()) ++at_;
    const std::string_view current = token_;
    token_ = text_.substr(start, at_ - start);
    return current;
  }

  bool looking_at(std::string_view prefix) const { return text_.substr(at_).starts_with(prefix); }

  void skip_to(std::string_view end) {
    while (at_ < text_.size() && !looking_at(end)) line_ += text_[at_++] == '\n';
  }

  void skip_blanks() {
    while (at_ < text_.size()) {
      if (std::isspace(static_cast<unsigned char>(text_[at_]))) {
        line_ += text_[at_++] == '\n';
      } else if (looking_at("//")) {
        skip_to("\n");
      } else if (looking_at("/*")) {
        skip_to("*/");
        at_ = std::min(at_ + 2, text_.size());
      } else {
        return;
      }
    }
  }

  void skip_line() {
    skip_to("\n");
    next();
  }

  std::string_view skip_braces() {
    if (token_ != "{") unexpected();
    const size_t start = at_ - 1;
    for (int depth = 1; depth > 0; ++at_) {
      skip_blanks();
      require(at_ < text_.size(), CUDA_ERROR_INVALID_PTX, "the PTX ends inside braces");
      depth += (text_[at_] == '{') - (text_[at_] == '}');
    }
    const std::string_view skipped = text_.substr(start, at_ - start);
    next();
    return skipped;
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) unexpected();
  }

  [[noreturn]] void unexpected() const {
    fail(CUDA_ERROR_INVALID_PTX, "line {}: unexpected '{}'", line_, token_);
  }

  std::string_view text_;
  size_t at_ = 0;
  int line_;
  std::string_view token_;
};

}  // namespace

Type find_type(std::string_view name) {
  for (const Type& type : kTypes) {
    if (type.name == name) return type;
  }
  return {};
}

std::vector<std::string_view> split_at_dots(std::string_view word) {
  std::vector<std::string_view> parts;
  for (size_t start = 0; start < word.size();) {
    const size_t end = std::min(word.find('.', start), word.size());
    if (end > start) parts.push_back(word.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

uint64_t Operand::bits(bool wide) const {
  if (kind == kDouble && !wide)
    return std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(value)));
  if (kind == kFloat && wide) return std::bit_cast<uint64_t>(double{std::bit_cast<float>(uint32_t(value))});
  return value;
}

ModuleSyntax parse_module(std::string_view text) { return Parser(text, 1).module(); }

std::vector<Statement> parse_body(const Function& function) {
  return Parser(function.body, function.line).scope();
}

}  // namespace sluice::emulator
