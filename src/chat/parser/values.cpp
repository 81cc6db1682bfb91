#include "chat/parser/values.h"

#include <algorithm>
#include <cctype>

#include "chat/dialects/dialect.h"
#include "chat/schema.h"
#include "chat/white_space.h"
#include "text/utf8.h"

namespace sluice::chat {
namespace {

constexpr size_t kMaxValueDepth = 64;

bool is_one_of(int byte, std::string_view bytes) {
  return byte != Input::kEnd && bytes.find(static_cast<char>(byte)) != std::string_view::npos;
}

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

bool take_one_of(std::string_view& text, std::string_view bytes) {
  if (text.empty() || !is_one_of(text[0], bytes)) return false;
  text.remove_prefix(1);
  return true;
}

// Also takes +1, .5 and 5., which JSON does not. Leading zeros mean a code rather than a number.
std::optional<std::string> number_to_json(std::string_view text) {
  std::string json = text.starts_with('-') ? "-" : "";
  take_one_of(text, "+-");
  const std::string_view whole = take_digits(text);
  const bool has_point = take_one_of(text, ".");
  const std::string_view fraction = take_digits(text);
  if ((whole.empty() && fraction.empty()) || (whole.size() > 1 && whole[0] == '0')) return std::nullopt;
  json += whole.empty() ? "0" : whole;
  if (has_point) json.append(".").append(fraction.empty() ? "0" : fraction);
  const std::string_view exponent = text;
  if (take_one_of(text, "eE")) {
    take_one_of(text, "+-");
    const size_t digits = take_digits(text).size();
    if (digits == 0 || digits > 6) return std::nullopt;
  }
  if (!text.empty()) return std::nullopt;
  return json.append(exponent);
}

std::optional<std::string> word_to_json(std::string_view word) {
  if (word == "true" || word == "True") return "true";
  if (word == "false" || word == "False") return "false";
  if (word == "null" || word == "None") return "null";
  return number_to_json(word);
}

}  // namespace

// The model's JSON spacing is kept, so that a client that sends it back unchanged hits the prefix cache.
Task ValueParser::skip_space(std::string& json) {
  return input_.skip_space(syntax_ == LiteralSyntax::kJson ? &json : nullptr);
}

Task ValueParser::value(std::string& json) {
  const int byte = co_await input_.peek();
  if (byte == '{' || byte == '[' || (byte == '(' && syntax_ == LiteralSyntax::kPython)) {
    if (!co_await container(byte == '{', json)) co_return false;
    json += byte == '{' ? '}' : ']';
    co_return true;
  }
  if (byte == '"' || byte == '\'') co_return co_await read_quoted_string(input_, syntax_, quote_, json);
  if (syntax_ == LiteralSyntax::kGemma && co_await input_.at(quote_)) {
    co_return co_await read_gemma_string(input_, quote_, closers_, json);
  }
  co_return co_await word(json);
}

Task ValueParser::arguments(std::string& json) {
  const int byte = co_await input_.peek();
  if (byte != '{' && byte != '(') co_return false;
  if (byte == '{' || !co_await input_.at("({")) co_return co_await container(true, json);
  input_.advance();
  if (!co_await container(true, json)) co_return false;
  co_return co_await input_.take(")");
}

Task ValueParser::encoded_arguments(std::string& json) {
  std::string written;
  if (!co_await value(written)) co_return false;
  const std::optional<std::string> object =
      written == "null" || written == "\"\"" ? "{}" : literal_to_json(string_of(written));
  if (!object || !object->starts_with('{')) co_return false;
  json = object->substr(0, object->size() - 1);
  co_return true;
}

Task ValueParser::container(bool is_object, std::string& json) {
  if (closers_.size() >= kMaxValueDepth) co_return false;
  const int opener = co_await input_.peek();
  const char closer = opener == '{' ? '}' : opener == '[' ? ']' : ')';
  closers_.insert(0, 1, closer);
  input_.advance();
  json += is_object ? '{' : '[';
  for (bool first = true;; first = false) {
    std::string space;
    co_await skip_space(space);
    while (lenient_ && is_object && co_await input_.at("]")) input_.advance();
    const bool comma = !first && co_await input_.at(",");
    if (comma) {
      input_.advance();
      co_await skip_space(space);
    }
    const int next = co_await input_.peek();
    if (next == closer) {
      input_.advance();
      json += space;
      break;
    }
    if (lenient_ && closers_.size() == 1 && !first && co_await input_.sees(call_close_)) break;
    if (next == Input::kEnd || (!first && !comma && !lenient_)) co_return false;
    json += first ? space : "," + space;
    if (is_object && !co_await key(json)) co_return false;
    if (!co_await value(json)) co_return false;
  }
  closers_.erase(0, 1);
  co_return true;
}

// Reads the colon too.
Task ValueParser::key(std::string& json) {
  if (is_one_of(co_await input_.peek(), "\"'<")) {
    const bool quoted =
        !co_await input_.at("<") || (syntax_ == LiteralSyntax::kGemma && co_await input_.at(quote_));
    if (!quoted || !co_await value(json)) co_return false;
  } else {
    const size_t start = input_.position();
    for (int byte = co_await input_.peek(); byte != ':' && byte != '='; byte = co_await input_.peek()) {
      if (byte == Input::kEnd || is_one_of(byte, "\n,<{}")) co_return false;
      input_.advance();
    }
    if (input_.position() == start) co_return false;
    append_quoted(trim(input_.since(start)), json);
  }
  co_await input_.skip_space();
  if (!is_one_of(co_await input_.peek(), ":=")) co_return false;
  input_.advance();
  json += ':';
  co_await skip_space(json);
  co_return true;
}

Task ValueParser::word(std::string& json) {
  const size_t start = input_.position();
  int next = co_await input_.peek();
  for (; std::isalnum(next) != 0 || is_one_of(next, "+-."); next = co_await input_.peek()) input_.advance();
  const std::optional<std::string> literal = word_to_json(input_.since(start));
  if (syntax_ == LiteralSyntax::kGemma && lenient_) {
    co_await input_.skip_space();
    next = co_await input_.peek();
    const bool stands_alone =
        next == Input::kEnd || is_one_of(next, ",}])") || co_await input_.sees(call_close_);
    if (!literal || !stands_alone) {
      input_.rewind(start);
      co_return co_await gemma_text_without_opener(json);
    }
  }
  if (literal) json += *literal;
  co_return literal.has_value();
}

// A Gemma string with no opening delimiter. It ends at a delimiter that can only be a closing one, or else at
// the next comma or bracket.
Task ValueParser::gemma_text_without_opener(std::string& json) {
  if (!input_.can_backtrack()) co_return false;
  const size_t start = input_.position();
  while (co_await input_.peek() != Input::kEnd) {
    if (co_await input_.at(quote_) || co_await input_.at(call_close_)) break;
    input_.advance();
  }
  const std::string text(input_.since(start));
  if (co_await input_.at(quote_) && !trim_end(text).ends_with(':') && !text.ends_with('[')) {
    input_.advance(quote_.size());
    append_quoted(text, json);
    co_return true;
  }
  const size_t end = text.find_first_of(std::string{',', closers_.empty() ? ',' : closers_[0]});
  if (end == 0 || end == std::string::npos) co_return false;
  input_.rewind(start + end);
  append_quoted(trim(text.substr(0, end)), json);
  co_return true;
}

std::string string_of(std::string_view json) {
  const auto value = parse_json(text::to_valid_utf8(json));
  return value && value->is_string() ? std::string(value->get_string()) : std::string();
}

std::optional<std::string> literal_to_json(std::string_view text) {
  text = trim(text);
  Input input;
  input.push(text);
  input.close(false);
  std::string json;
  ValueParser parser(input, LiteralSyntax::kPython);
  if (!parser.value(json).result() || input.position() != text.size()) return std::nullopt;
  return json;
}

}  // namespace sluice::chat
