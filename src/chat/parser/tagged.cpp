#include "chat/parser/tagged.h"

#include "chat/parser/values.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

// No number or keyword is longer, so a longer value that opens no bracket is a string and can be streamed.
constexpr size_t kMaxScalarBytes = 40;

bool may_be_text(const TypeNames& types) {
  return types.empty() || types.contains("string") || types.contains("");
}

bool can_only_be_text(const TypeNames& types, std::string_view start) {
  if (types.empty() || (types.size() == 1 && types.contains("string"))) return true;
  if (start.size() != kMaxScalarBytes || !may_be_text(types)) return false;
  start = trim_start(start);
  return !start.empty() && start[0] != '{' && start[0] != '[';
}

bool allows(const TypeNames& types, std::string_view json) {
  if (json[0] == '"') return false;
  if (types.contains("")) return true;
  if (json[0] == '{' || json[0] == '[') return types.contains(json[0] == '{' ? "object" : "array");
  if (json == "null") return types.contains("null");
  if (json == "true" || json == "false") return types.contains("boolean");
  return types.contains("number") ||
         (types.contains("integer") && json.find_first_of(".eE") == std::string_view::npos);
}

// A value that cannot be converted stays a string, so that the client reports its own validation error.
void append_typed(const TypeNames& types, std::string_view text, std::string& json) {
  const std::optional<std::string> literal = literal_to_json(text);
  if (literal && (!may_be_text(types) || allows(types, *literal))) {
    json += *literal;
  } else {
    append_quoted(text, json);
  }
}

}  // namespace

Task TaggedArgumentParser::arguments(std::string& json) {
  json += '{';
  for (bool first = true;; first = false) {
    if (co_await input_.take(tags_.key_open)) {
      if (!first) json += ',';
      if (!co_await pair(json)) co_return false;
      continue;
    }
    if (co_await input_.take(tags_.end)) co_return true;
    if (co_await input_.sees(format_.close) || co_await input_.sees(format_.section_close)) co_return true;
    co_return co_await input_.sees_end() && !input_.truncated();
  }
}

Task TaggedArgumentParser::pair(std::string& json) {
  static const TypeNames text_only = {"string"};
  static const TypeNames json_only = {"object"};
  const size_t start = input_.position();
  for (int byte = co_await input_.peek();; byte = co_await input_.peek()) {
    if (byte == Input::kEnd) co_return false;
    const bool ends_unquoted = byte == ' ' && !tags_.json_key_close.empty();
    if (byte == '<' || byte == '>' || byte == '"' || byte == '\'' || ends_unquoted) break;
    input_.advance();
  }
  const std::string key(trim(input_.since(start)));
  const TypeNames* types = &tools_.types(tool_, key);
  if (co_await input_.take(tags_.key_close)) {
    if (!tags_.json_key_close.empty()) types = &text_only;
  } else if (!tags_.json_key_close.empty() && co_await input_.take(tags_.json_key_close)) {
    types = &json_only;
  } else {
    co_return false;
  }
  append_quoted(key, json);
  json += ':';
  co_return co_await value(*types, json);
}

Task TaggedArgumentParser::value(const TypeNames& types, std::string& json) {
  const bool on_own_lines = tags_.trims_line_feeds && co_await input_.at("\n");
  if (on_own_lines) input_.advance();
  const bool in_cdata = tags_.cdata && co_await input_.at(kCdataOpen);
  if (in_cdata) input_.advance(kCdataOpen.size());
  const size_t start = input_.position();
  std::string held;
  bool streaming = false;
  while (true) {
    if (!streaming && can_only_be_text(types, held)) {
      streaming = true;
      append_quoted(held, json);
      json.pop_back();
    }
    const int byte = co_await input_.peek();
    if (byte == Input::kEnd) co_return false;
    const size_t here = input_.position();
    if (in_cdata) {
      if (byte == ']' && co_await input_.at(kCdataClose)) {
        input_.advance(kCdataClose.size());
        if (co_await input_.take(tags_.value_close)) break;
        input_.rewind(here);
      }
      input_.advance();
    } else if (byte == '\n' && tags_.trims_line_feeds) {
      input_.advance();
      if (co_await take_value_end(true, on_own_lines)) break;
    } else {
      if (byte == '<' && co_await take_value_end(on_own_lines && here == start, on_own_lines)) break;
      input_.advance();
    }
    if (streaming) {
      append_escaped(static_cast<char>(byte), json);
    } else {
      held += static_cast<char>(byte);
    }
  }
  if (streaming) {
    json += '"';
  } else {
    append_typed(types, held, json);
  }
  co_return true;
}

// Consumes input only if it is a closer that really ends the value.
Task TaggedArgumentParser::take_value_end(bool line_start, bool on_own_lines) {
  const size_t start = input_.position();
  const std::string_view closer = trim(tags_.value_close);
  if (co_await input_.at(closer)) {
    input_.advance(closer.size());
    if (!tags_.closer_may_be_data) co_return true;
    if (line_start || !on_own_lines || co_await input_.at("\n")) {
      for (const std::string_view follower : {tags_.key_open, tags_.end, format_.close}) {
        if (co_await input_.sees(follower)) co_return true;
      }
    }
    if (co_await input_.sees_end()) co_return true;
  } else if (tags_.closer_may_be_data && (line_start || !on_own_lines) && co_await input_.at(tags_.end)) {
    // The model left the closer out.
    input_.advance(tags_.end.size());
    const bool ends = co_await input_.sees(format_.close) || co_await input_.sees_end();
    input_.rewind(start);
    co_return ends;
  }
  input_.rewind(start);
  co_return false;
}

}  // namespace sluice::chat
