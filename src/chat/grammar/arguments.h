// The grammar of one tool's arguments, in a given ArgumentSyntax.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "chat/dialects/dialect.h"
#include "chat/grammar/lark.h"
#include "chat/schema.h"
#include "sluice/conversation.h"

namespace sluice::chat {

// Says whether a whole grammar compiles.
using CompileCheck = std::function<bool(const std::string& grammar)>;

struct CallableTool {
  std::string name;
  json::value schema;
  bool strict = false;  // reject a schema that is too large to enforce, instead of relaxing it
  const OutputFormat* input_format = nullptr;  // of a custom tool's `input`
};

class ArgumentGrammar {
 public:
  // With a `check`, each value's schema is first compiled alone, and relaxed if that fails.
  ArgumentGrammar(Lark& lark, const ToolCallFormat& format, const CallableTool& tool, CompileCheck check)
      : lark_(lark), format_(format), tool_(tool), root_(tool.schema), check_(std::move(check)) {}

  // An expression for all that follows the call's name, up to its `close`.
  std::string arguments();

 private:
  static constexpr int kMaxSchemaDepth = 32;
  static constexpr size_t kMaxGrammarBytes = size_t{2} << 20;

  struct Pair {
    std::string expression;
    bool required = false;
  };

  void relax() const;
  std::vector<json::value> kinds_of(const json::value& schema) const;
  std::string object(const json::value& schema, bool is_top);
  std::string in_any_order(std::vector<Pair> pairs, const std::string& separator);
  std::string key(std::string_view name, bool is_top) const;
  std::string other_key(const json::value& schema, bool is_top, std::string_view pattern = {});

  std::string value(const json::value& schema);
  std::string tagged_value(const json::value& choice);
  std::string native_value(const json::value& choice);
  std::string native_array(const json::value& schema);
  std::string native_constant(const json::value& constant) const;
  std::string raw_text(const json::value& schema, const std::string& forbidden, const std::string& closer);

  std::string json_value(const json::value& schema);
  std::string json_rule(const json::value& schema);
  std::string written_out(const json::value& schema);
  bool reaches_shared_definition(const json::value& schema);

  Lark& lark_;
  const ToolCallFormat& format_;
  const CallableTool& tool_;
  const json::value& root_;
  CompileCheck check_;
  std::unordered_map<std::string, std::string> rules_;  // by schema, which also stops recursion
  int depth_ = 0;
  int unions_ = 0;  // of objects or arrays, around the value at hand
  std::optional<std::unordered_map<const json::value*, int>> uses_;  // the references to each definition
  std::unique_ptr<ArgumentGrammar> json_;                            // for JSON inside another syntax
};

}  // namespace sluice::chat
