#include "chat/parser/tool_call_parser.h"

#include <algorithm>
#include <cctype>

#include "chat/parser/tagged.h"
#include "chat/parser/values.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

constexpr size_t kMaxNameBytes = 256;

bool is_name_byte(int byte) {
  return std::isalnum(byte) != 0 || byte == '_' || byte == '-' || byte == '.' || byte == ':' || byte == '/';
}

}  // namespace

Task ToolCallParser::section() {
  const size_t start = input_.position();
  if (confidence_ == Confidence::kUnambiguous)
    state_.grammar_trigger = GrammarTrigger{GrammarTrigger::Kind::kCall, "", start};
  input_.take_hit_end();
  const bool opened = co_await input_.take(format_.section_open);
  if (!opened || !co_await call()) {
    if (!opened && format_.confidence == Confidence::kUnambiguous && input_.take_hit_end() &&
        input_.truncated()) {
      co_return co_await skip_broken_call(true);
    }
    input_.rewind(start);
    co_return false;
  }
  // In a format where each call has its own opener, control returns to TurnParser between calls.
  const bool repeats =
      !format_.section_open.empty() || (format_.open.empty() && confidence_ != Confidence::kNearMiss);
  confidence_ = Confidence::kUnambiguous;
  while (repeats && co_await input_.peek() != Input::kEnd) {
    const size_t after_call = input_.position();
    co_await input_.take(format_.separator);
    input_.take_hit_end();
    if (!format_.section_close.empty() && co_await input_.take(format_.section_close)) break;
    if (input_.take_hit_end()) {
      co_await input_.skip_rest();
      break;
    }
    if (co_await call()) continue;
    input_.rewind(after_call);
    break;
  }
  state_.grammar_trigger.reset();
  co_return true;
}

// Also returns true for a malformed or truncated call, which must not be emitted as text.
Task ToolCallParser::call() {
  name_.clear();
  written_id_.clear();
  reached_arguments_ = false;
  input_.take_hit_end();
  bool complete = co_await input_.take(format_.open);
  if (complete)
    complete = co_await (format_.syntax == ArgumentSyntax::kJsonObject ? json_object_call() : named_call());
  if (complete && co_await close_call()) {
    finish_call();
    co_return true;
  }
  const bool cut = input_.take_hit_end() && input_.truncated();
  const bool names_a_tool = !name_.empty() && state_.tools.any_begins_with(name_);
  const bool was_a_call =
      output_.in_call() || (reached_arguments_ && confidence_ == Confidence::kUnambiguous) ||
      (cut && (std::min(confidence_, format_.confidence) == Confidence::kUnambiguous || names_a_tool));
  if (cut && !output_.in_call() && state_.tools.has(name_)) state_.start_call(name_, written_id_);
  output_.leave_call();
  if (!was_a_call) co_return false;
  co_return co_await skip_broken_call(cut);
}

Task ToolCallParser::name() {
  co_await input_.skip_space();
  for (int byte = co_await input_.peek(); byte != Input::kEnd; byte = co_await input_.peek()) {
    if (!is_name_byte(byte) && !state_.tools.any_begins_with(name_ + static_cast<char>(byte))) break;
    if (name_.size() == kMaxNameBytes) co_return false;
    name_ += static_cast<char>(byte);
    input_.advance();
  }
  name_.resize(trim_end(name_).size());
  if (state_.dialect.ids == CallIds::kInName) {
    if (const size_t colon = name_.rfind(':'); colon != std::string::npos) {
      written_id_ = name_;
      name_.resize(colon);
    }
  }
  if (!state_.tools.has(name_) && name_.starts_with("functions.")) name_.erase(0, name_.find('.') + 1);
  if (state_.dialect.ids == CallIds::kNineLetters && co_await input_.take("[CALL_ID]")) {
    while (is_name_byte(co_await input_.peek())) input_.advance();
  }
  co_return name_is_plausible();
}

// A well-formed call to an unknown tool is passed on, so that the client's error can correct the model.
bool ToolCallParser::name_is_plausible() const {
  return !name_.empty() && (confidence_ == Confidence::kUnambiguous || state_.tools.has(name_));
}

Task ToolCallParser::named_call() {
  if (!co_await name()) co_return false;
  const bool closed_name = co_await input_.take(format_.name_close);
  co_await input_.skip_space();
  const size_t offset = input_.position();
  const bool lenient = confidence_ != Confidence::kNearMiss;
  if (format_.syntax == ArgumentSyntax::kTagged) {
    if (!closed_name) co_return false;
    if (!co_await input_.sees(format_.tags.key_open) && !co_await input_.sees(format_.tags.end))
      co_return false;
    begin_arguments(offset);
    TaggedArgumentParser parser(input_, format_, state_.tools, name_);
    co_return co_await parser.arguments(output_.arguments());
  }
  if (lenient && co_await input_.sees(format_.close)) {
    output_.arguments() = "{";
    co_return true;
  }
  const int opener = co_await input_.peek();
  if (format_.syntax == ArgumentSyntax::kPython) {
    if (!co_await sees_python_arguments()) co_return false;
  } else if (opener != '{' && (opener != '(' || format_.syntax != ArgumentSyntax::kGemma)) {
    co_return false;
  }
  begin_arguments(offset);
  const LiteralSyntax syntax = format_.syntax == ArgumentSyntax::kGemma    ? LiteralSyntax::kGemma
                               : format_.syntax == ArgumentSyntax::kPython ? LiteralSyntax::kPython
                                                                           : LiteralSyntax::kJson;
  ValueParser parser(input_, syntax, lenient, trim(format_.close), format_.quote);
  co_return co_await parser.arguments(output_.arguments());
}

// Matches `()` or `(key=`, but not prose such as `(word)`.
Task ToolCallParser::sees_python_arguments() {
  const size_t start = input_.position();
  if (!co_await input_.take("(")) co_return false;
  co_await input_.skip_space();
  bool found = co_await input_.at(")");
  while (!found && is_name_byte(co_await input_.peek())) input_.advance();
  if (!found) found = co_await input_.take("=");
  input_.rewind(start);
  co_return found || confidence_ == Confidence::kUnambiguous;
}

Task ToolCallParser::json_object_call() {
  if (!co_await input_.take("{")) co_return false;
  ValueParser parser(input_, LiteralSyntax::kJson);
  bool has_arguments = false;
  while (!has_arguments || name_.empty()) {
    co_await input_.skip_space();
    const int quote = co_await input_.peek();
    if (quote != '"' && quote != '\'') break;
    std::string text;
    if (!co_await parser.value(text) || !co_await input_.take(":")) co_return false;
    co_await input_.skip_space();
    const std::string key = string_of(std::exchange(text, {}));
    if ((key == "arguments" || key == "parameters") && !has_arguments) {
      has_arguments = true;
      if (!co_await json_arguments()) co_return false;
    } else {
      const bool expected = key == "name" || key == "id" || key == "type";
      if (!expected && confidence_ != Confidence::kUnambiguous) co_return false;
      const bool whole = co_await parser.value(text);
      if (key == "name") name_ = string_of(whole ? text : text + '"');
      if (!whole || (key == "name" && !name_is_plausible())) co_return false;
    }
    if ((!has_arguments || name_.empty()) && !co_await input_.take(",")) break;
  }
  if (!name_is_plausible() || (!has_arguments && confidence_ != Confidence::kUnambiguous)) co_return false;
  if (!has_arguments) output_.arguments() = "{";
  // Skip any remaining members, such as an id.
  for (std::string ignored; co_await input_.take(",");) {
    co_await input_.skip_space();
    if (!co_await input_.at("\"") || !co_await parser.value(ignored) || !co_await input_.take(":")) break;
    co_await input_.skip_space();
    if (!co_await parser.value(ignored)) break;
  }
  if (co_await input_.take("}")) co_return true;
  co_return has_arguments&& confidence_ != Confidence::kNearMiss &&
      !(co_await input_.sees_end() && input_.truncated());
}

Task ToolCallParser::json_arguments() {
  ValueParser parser(input_, LiteralSyntax::kJson, confidence_ != Confidence::kNearMiss, trim(format_.close));
  if (co_await input_.at("{")) {
    if (!name_.empty()) begin_arguments(input_.position());
    co_return co_await parser.arguments(output_.arguments());
  }
  co_return co_await parser.encoded_arguments(output_.arguments());
}

void ToolCallParser::begin_arguments(size_t offset) {
  reached_arguments_ = true;
  if (state_.tools.empty()) return;
  if (confidence_ != Confidence::kNearMiss) state_.start_call(name_, written_id_);
  // A near miss with the native argument syntax can still be constrained by the native format's grammar.
  const ToolCallFormat& format =
      format_.confidence == Confidence::kNearMiss ? state_.dialect.call_formats[0] : format_;
  if (format.syntax != format_.syntax) return;
  state_.grammar_trigger =
      GrammarTrigger{GrammarTrigger::Kind::kCall,
                     std::string(format.section_open) + call_head(state_.dialect, format, name_), offset};
}

// The arguments are complete, so this fails only if the length limit truncated the closer.
Task ToolCallParser::close_call() {
  if (trim(format_.close).empty()) co_return true;
  const size_t start = input_.position();
  while (true) {
    input_.take_hit_end();
    if (co_await input_.take(format_.close)) co_return true;
    if (input_.take_hit_end()) {
      co_await input_.skip_rest();
      co_return !input_.truncated();
    }
    if (!co_await input_.take("}") && !co_await input_.take("]")) break;
  }
  input_.rewind(start);
  co_return true;
}

void ToolCallParser::finish_call() {
  state_.grammar_trigger.reset();
  if (state_.tools.empty()) {
    // With no tools offered the client cannot run the call, and it is not an answer: emit it as reasoning.
    output_.marker();
    for (const char byte : "\n" + name_ + " " + output_.arguments() + "}")
      output_.text(Channel::kReasoning, byte);
    output_.leave_call();
    return;
  }
  if (!output_.in_call()) state_.start_call(name_, written_id_);
  output_.end_call();
  if (confidence_ == Confidence::kNearMiss) ++state_.recovered_calls;
}

Task ToolCallParser::skip_broken_call(bool to_the_end) {
  output_.marker();
  state_.grammar_trigger.reset();
  if (to_the_end) co_await input_.skip_rest();
  const std::string_view close = trim(!format_.close.empty() ? format_.close : format_.tags.end);
  const std::string_view next = first_part(format_.open);
  while (co_await input_.peek() != Input::kEnd) {
    if (co_await input_.at(close)) {
      input_.advance(close.size());
      break;
    }
    if (co_await input_.at(next) ||
        (format_.section_close.size() > 1 && co_await input_.at(trim(format_.section_close))))
      break;
    input_.advance();
  }
  co_return true;
}

}  // namespace sluice::chat
