#include "chat/grammar/cache.h"

#include <algorithm>
#include <boost/json/serialize.hpp>

#include "chat/grammar/gbnf.h"
#include "chat/grammar/schema_compiler.h"
#include "chat/grammar/structural_tag.h"
#include "chat/grammar/tool_calls.h"
#include "sluice/error.h"

namespace sluice::chat {
namespace {

using text::GrammarKind;

// A compiled grammar's size is unknown, so each is charged this much plus its text. That keeps 32 to 64.
constexpr size_t kEntryBytes = size_t{256} << 10;
constexpr size_t kCacheBytes = size_t{16} << 20;

// Two bytes of a pattern, such as \w, can compile to thousands.
constexpr size_t kMaxPatternBytes = size_t{64} << 10;
// The total size of the grammars that may be test-compiled for one list of tools.
constexpr size_t kMaxTriedBytes = size_t{8} << 20;

// Special tokens are in grammars only where the dialect's markers need them.
std::vector<text::Token> excluded_tokens(const text::Tokenizer& tokenizer, const Dialect& dialect,
                                         std::span<const text::Token> stop_tokens) {
  std::vector<text::Token> excluded(stop_tokens.begin(), stop_tokens.end());
  for (const text::AddedToken& token : tokenizer.added_tokens()) {
    if (token.special && !dialect.uses(token.text)) excluded.push_back(token.id);
  }
  return excluded;
}

}  // namespace

GrammarCache::GrammarCache(const text::Tokenizer& tokenizer, const Dialect& dialect,
                           std::span<const text::Token> stop_tokens, GrammarOptions options)
    : dialect_(dialect),
      options_(std::move(options)),
      compiler_(tokenizer, excluded_tokens(tokenizer, dialect, stop_tokens)),
      cache_(kCacheBytes, kEntryBytes) {}

void GrammarCache::warn_once(const std::set<std::string>& relaxed) const {
  const std::lock_guard lock(mutex_);
  for (const std::string& what : relaxed) {
    if (options_.warn && warned_.insert(what).second)
      options_.warn("a request's schema is not enforced in full: " + what + " (logged once)");
  }
}

text::GrammarMatcher GrammarCache::compile_schema(json::value schema, const OutputFormat& format) const {
  drop_large_bounds(schema);
  if (size_t bytes_left = kMaxPatternBytes; !limit_patterns(schema, bytes_left))
    throw std::runtime_error("its patterns pass the limit of " + std::to_string(kMaxPatternBytes) + " bytes");
  if (options_.disable_additional_properties || format.disable_additional_properties)
    forbid_additional_properties(schema);
  SchemaCompiler schemas(compiler_, compiler_.deadline_in(options_.timeout_seconds));
  schemas.rewrite(schema);
  text::GrammarMatcher matcher =
      schemas.compile(schema, !options_.disable_any_whitespace && !format.disable_any_whitespace);
  warn_once(schemas.relaxed());
  return matcher;
}

Grammar GrammarCache::calls(std::span<const Tool* const> tools, bool repeats) const {
  std::string key = repeats ? "calls+" : "calls";
  for (const Tool* tool : tools) {
    key.append(literal(tool->name))
        .append(tool->strict ? "!" : "")
        .append(std::to_string(tool->parameters.size()));
    key.append(":").append(tool->parameters);
    key.append(std::to_string(static_cast<int>(tool->input_format.kind)))
        .append(literal(tool->input_format.definition));
  }
  return cache_.get(key, [&] { return compile_calls(tools, repeats); });
}

text::GrammarMatcher GrammarCache::compile_calls(std::span<const Tool* const> tools, bool repeats) const {
  text::Deadline deadline = compiler_.deadline_in(options_.timeout_seconds);
  SchemaCompiler schemas(compiler_, deadline);
  std::vector<CallableTool> callable;
  size_t pattern_bytes_left = kMaxPatternBytes;
  for (const Tool* tool : tools) {
    std::optional<json::value> schema = parse_json(tool->parameters);
    if (!schema || !schema->is_object()) schema = json::object{{"properties", json::object()}};
    drop_large_bounds(*schema);
    try {
      if (!limit_patterns(*schema, pattern_bytes_left) && tool->strict)
        throw std::runtime_error("the tools' patterns pass the limit of " + std::to_string(kMaxPatternBytes) +
                                 " bytes");
      schemas.rewrite(*schema);
      if (tool->strict) schemas.compile(*schema, false);
    } catch (const std::runtime_error& error) {
      if (tool->strict) {
        throw RequestError("tools", "tools: the schema of the strict tool " + literal(tool->name) +
                                        " cannot be enforced: " + cause_of(error));
      }
      schema = json::object();
    }
    callable.push_back({tool->name, std::move(*schema), tool->strict});
    if (tool->input_format.kind == OutputFormat::Kind::kText) continue;
    try {
      if (tool->input_format.definition.size() > pattern_bytes_left)
        throw std::runtime_error("it is too large");
      pattern_bytes_left -= tool->input_format.definition.size();
      callable.back().input_format = &tool->input_format;
      compiler_.compile(GrammarKind::kLark, call_grammar(dialect_, {&callable.back(), 1}, false, {}),
                        deadline);
    } catch (const std::runtime_error&) {
      // The model is still shown the grammar, and an agent can go on.
      callable.back().input_format = nullptr;
      warn_once({"a custom tool's grammar that is not plain Lark, or passes the limits"});
    }
  }
  warn_once(schemas.relaxed());

  std::string cause;
  const auto attempt = [&](const std::string& grammar) -> std::optional<text::GrammarMatcher> {
    try {
      return compiler_.compile(GrammarKind::kLark, grammar, deadline);
    } catch (const std::runtime_error& error) {
      cause = cause_of(error);
      return std::nullopt;
    }
  };
  size_t tried_bytes = 0;
  const auto may_try = [&] {
    return tried_bytes <= kMaxTriedBytes && std::chrono::steady_clock::now() < deadline;
  };
  const auto attempt_within_budget = [&](const std::string& grammar) {
    tried_bytes += grammar.size();
    return may_try() ? attempt(grammar) : std::nullopt;
  };
  // Once the budget is spent, a schema passes unchecked, and fails later with the whole grammar if it is bad.
  const CompileCheck check = [&](const std::string& grammar) {
    return attempt_within_budget(grammar) || !may_try();
  };
  if (auto whole = attempt(call_grammar(dialect_, callable, repeats, {}))) return std::move(*whole);
  warn_once({"the parts of a tool's schema that do not compile within the limits"});
  if (auto relaxed = attempt_within_budget(call_grammar(dialect_, callable, repeats, check)))
    return std::move(*relaxed);
  for (CallableTool& tool : callable) {
    if (may_try() && !tool.strict && !check(call_grammar(dialect_, {&tool, 1}, false, check)))
      tool.schema = json::object();
  }
  if (auto the_rest = attempt_within_budget(call_grammar(dialect_, callable, repeats, check)))
    return std::move(*the_rest);
  // Each tool compiles alone, but together they are too large: constrain only the names of non-strict tools.
  for (CallableTool& tool : callable) {
    if (!tool.strict) tool.schema = json::object();
  }
  tried_bytes = 0;
  deadline = compiler_.deadline_in(options_.timeout_seconds);
  if (auto names_only = attempt(call_grammar(dialect_, callable, repeats, check)))
    return std::move(*names_only);
  throw RequestError("tools", "tools: together they pass the limit on a grammar's cost: " + cause);
}

Grammar GrammarCache::format(const OutputFormat& format) const {
  const std::string field = format.field.empty() ? "response_format" : format.field;
  size_t bytes = format.definition.size();
  for (const std::string& choice : format.choices) bytes += choice.size();
  const bool is_pattern =
      format.kind == OutputFormat::Kind::kRegex || format.kind == OutputFormat::Kind::kGrammar;
  if (const size_t limit = is_pattern ? kMaxPatternBytes : kMaxFormatBytes; bytes > limit) {
    throw RequestError(field, field + ": " + std::to_string(bytes) + " bytes is more than the limit of " +
                                  std::to_string(limit));
  }
  std::string key = "format" + std::to_string(static_cast<int>(format.kind));
  key.append(format.disable_any_whitespace ? "w" : "-")
      .append(format.disable_additional_properties ? "p" : "-");
  key += format.definition;
  for (const std::string& choice : format.choices) key += literal(choice);
  try {
    return cache_.get(key, [&] { return compile_format(format); });
  } catch (const std::runtime_error& error) {
    throw RequestError(field, field + " cannot be enforced: " + cause_of(error));
  }
}

text::GrammarMatcher GrammarCache::compile_format(const OutputFormat& format) const {
  const text::Deadline deadline = compiler_.deadline_in(options_.timeout_seconds);
  switch (format.kind) {
    case OutputFormat::Kind::kRegex:
      return compiler_.compile(GrammarKind::kRegex, format.definition, deadline);
    case OutputFormat::Kind::kChoice: {
      if (format.choices.empty()) throw std::runtime_error("there is nothing to choose from");
      std::vector<std::string> choices;
      std::ranges::transform(format.choices, std::back_inserter(choices), literal);
      return compiler_.compile(GrammarKind::kLark, "start: CHOICE\nCHOICE: " + any_of(choices), deadline);
    }
    case OutputFormat::Kind::kGrammar:
      return compiler_.compile(
          GrammarKind::kLark,
          is_gbnf(format.definition) ? gbnf_to_lark(format.definition) : format.definition, deadline);
    case OutputFormat::Kind::kJsonSchema: {
      std::optional<json::value> schema = parse_json(format.definition);
      if (!schema) throw std::runtime_error("the schema is not valid JSON, or is nested more than 100 deep");
      return compile_schema(std::move(*schema), format);
    }
    case OutputFormat::Kind::kStructuralTag:
      return compile_structural_tag(format.definition, deadline);
    default:
      return compile_schema(json::object{{"type", "object"}}, format);
  }
}

text::GrammarMatcher GrammarCache::compile_structural_tag(const std::string& definition,
                                                          text::Deadline deadline) const {
  const std::optional<json::value> tag = parse_json(definition);
  if (!tag) throw std::runtime_error("it is not valid JSON, or is nested more than 100 deep");
  SchemaCompiler schemas(compiler_, deadline);
  const std::string grammar = structural_tag_to_lark(*tag, [&](json::value schema) {
    drop_large_bounds(schema);
    schemas.rewrite(schema);
    schemas.compile(schema, false);
    // White space after the value would hide the start of the tag's end from the lexer.
    schema.as_object()["x-guidance"] = {{"lenient", true},
                                        {"coerce_one_of", true},
                                        {"whitespace_flexible", false},
                                        {"item_separator", ", ?"},
                                        {"key_separator", ": ?"}};
    return schema;
  });
  warn_once(schemas.relaxed());
  return compiler_.compile(GrammarKind::kLark, grammar, deadline);
}

Grammar GrammarCache::pattern(const std::string& regex) const {
  return cache_.get("pattern" + regex, [&] { return compiler_.compile(GrammarKind::kRegex, regex); });
}

}  // namespace sluice::chat
