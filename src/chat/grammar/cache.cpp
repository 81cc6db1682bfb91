#include "chat/grammar/cache.h"

#include <algorithm>
#include <boost/json/serialize.hpp>

#include "chat/grammar/gbnf.h"
#include "chat/grammar/tool_calls.h"
#include "chat/white_space.h"
#include "sluice/error.h"
#include "text/utf8.h"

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

// Shortens llguidance's error, which goes on to quote the grammar.
std::string cause_of(const std::exception& error) {
  const std::string_view message = error.what();
  return text::to_valid_utf8(trim(message.substr(0, std::min<size_t>(message.find("\n  "), 300))));
}

text::GrammarMatcher compile_schema(const text::GrammarCompiler& compiler, json::value schema) {
  if (schema == true) schema = json::object();
  if (!schema.is_object()) throw std::runtime_error("a schema must be a JSON object");
  drop_large_bounds(schema);
  if (size_t bytes_left = kMaxPatternBytes; !limit_patterns(schema, bytes_left))
    throw std::runtime_error("its patterns pass the limit of " + std::to_string(kMaxPatternBytes) + " bytes");
  // Without a bound on white space, a model can pad the reply with it until `max_tokens`.
  json::object options{{"coerce_one_of", true}, {"whitespace_pattern", "[ \\n\\t]{1,40}"}};
  schema.get_object()["x-guidance"] = options;
  try {
    return compiler.compile(GrammarKind::kJsonSchema, json::serialize(schema));
  } catch (const std::runtime_error& error) {
    // In JSON Schema an unknown `format` is only an annotation, so retry ignoring it.
    if (std::string_view(error.what()).find("Unknown format") == std::string_view::npos) throw;
    options["lenient"] = true;
    schema.get_object()["x-guidance"] = options;
    return compiler.compile(GrammarKind::kJsonSchema, json::serialize(schema));
  }
}

}  // namespace

GrammarCache::GrammarCache(const text::Tokenizer& tokenizer, const Dialect& dialect,
                           std::span<const text::Token> stop_tokens)
    : dialect_(dialect),
      compiler_(tokenizer, excluded_tokens(tokenizer, dialect, stop_tokens)),
      cache_(kCacheBytes, kEntryBytes) {}

Grammar GrammarCache::calls(std::span<const Tool* const> tools, bool repeats) const {
  std::string key = repeats ? "calls+" : "calls";
  for (const Tool* tool : tools) {
    key.append(literal(tool->name))
        .append(tool->strict ? "!" : "")
        .append(std::to_string(tool->parameters.size()));
    key.append(":").append(tool->parameters);
  }
  return cache_.get(key, [&] { return compile_calls(tools, repeats); });
}

text::GrammarMatcher GrammarCache::compile_calls(std::span<const Tool* const> tools, bool repeats) const {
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
      if (tool->strict) compile_schema(compiler_, *schema);
    } catch (const std::runtime_error& error) {
      throw RequestError("tools", "tools: the schema of the strict tool " + literal(tool->name) +
                                      " cannot be enforced: " + cause_of(error));
    }
    callable.push_back({tool->name, std::move(*schema), tool->strict});
  }

  std::string cause;
  const auto attempt = [&](const std::string& grammar) -> std::optional<text::GrammarMatcher> {
    try {
      return compiler_.compile(GrammarKind::kLark, grammar);
    } catch (const std::runtime_error& error) {
      cause = cause_of(error);
      return std::nullopt;
    }
  };
  size_t tried_bytes = 0;
  const auto may_try = [&] { return tried_bytes <= kMaxTriedBytes; };
  const auto attempt_within_budget = [&](const std::string& grammar) {
    tried_bytes += grammar.size();
    return may_try() ? attempt(grammar) : std::nullopt;
  };
  // Once the budget is spent, a schema passes unchecked, and fails later with the whole grammar if it is bad.
  const CompileCheck check = [&](const std::string& grammar) {
    return attempt_within_budget(grammar) || !may_try();
  };
  if (auto whole = attempt(call_grammar(dialect_, callable, repeats, {}))) return std::move(*whole);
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
  std::string key = "format" + std::to_string(static_cast<int>(format.kind)) + format.definition;
  for (const std::string& choice : format.choices) key += literal(choice);
  try {
    return cache_.get(key, [&] { return compile_format(format); });
  } catch (const std::runtime_error& error) {
    throw RequestError(field, field + " cannot be enforced: " + cause_of(error));
  }
}

text::GrammarMatcher GrammarCache::compile_format(const OutputFormat& format) const {
  switch (format.kind) {
    case OutputFormat::Kind::kRegex:
      return compiler_.compile(GrammarKind::kRegex, format.definition);
    case OutputFormat::Kind::kChoice: {
      if (format.choices.empty()) throw std::runtime_error("there is nothing to choose from");
      std::vector<std::string> choices;
      std::ranges::transform(format.choices, std::back_inserter(choices), literal);
      return compiler_.compile(GrammarKind::kLark, "start: CHOICE\nCHOICE: " + any_of(choices));
    }
    case OutputFormat::Kind::kGrammar:
      return compiler_.compile(GrammarKind::kLark, is_gbnf(format.definition)
                                                       ? gbnf_to_lark(format.definition)
                                                       : format.definition);
    case OutputFormat::Kind::kJsonSchema: {
      std::optional<json::value> schema = parse_json(format.definition);
      if (!schema) throw std::runtime_error("the schema is not valid JSON, or is nested more than 100 deep");
      return compile_schema(compiler_, std::move(*schema));
    }
    default:
      return compile_schema(compiler_, json::object{{"type", "object"}});
  }
}

Grammar GrammarCache::pattern(const std::string& regex) const {
  return cache_.get("pattern" + regex, [&] { return compiler_.compile(GrammarKind::kRegex, regex); });
}

}  // namespace sluice::chat
