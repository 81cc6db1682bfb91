#include "chat/parser/calls.h"

#include <algorithm>
#include <cctype>

#include "chat/parser/tagged.h"
#include "chat/parser/values.h"
#include "chat/schema.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

constexpr size_t kLongestName = 256;

bool is_name_byte(int byte) {
  return std::isalnum(byte) != 0 || byte == '_' || byte == '-' || byte == '.' || byte == ':' || byte == '/';
}

std::string string_of(std::string_view json) {
  const auto value = parse_json(text::to_valid_utf8(json));
  return value && value->is_string() ? std::string(value->get_string()) : std::string();
}

}  // namespace

Task CallReader::section() {
  const size_t start = input_.position();
  if (trust_ == Trust::kMarked) reading_.opening = Opening{Opening::Kind::kCall, "", start};
  input_.take_met_end();
  const bool opened = co_await input_.take(form_.section_open);
  if (!opened || !co_await call()) {
    if (!opened && form_.trust == Trust::kMarked && input_.take_met_end() && input_.cut_short()) {
      co_return co_await skip_broken_call(true);
    }
    input_.rewind(start);
    co_return false;
  }
  // A form whose calls each have their own opener goes back to the turn's reader between them.
  const bool repeats = !form_.section_open.empty() || (form_.open.empty() && trust_ != Trust::kNearMiss);
  trust_ = Trust::kMarked;
  while (repeats && co_await input_.peek() != Input::kEnd) {
    const size_t after_call = input_.position();
    co_await input_.take(form_.separator);
    input_.take_met_end();
    if (!form_.section_close.empty() && co_await input_.take(form_.section_close)) break;
    if (input_.take_met_end()) {
      co_await input_.skip_rest();
      break;
    }
    if (co_await call()) continue;
    input_.rewind(after_call);
    break;
  }
  reading_.opening.reset();
  co_return true;
}

// True for a call that is broken or cut off too, since none of it is text.
Task CallReader::call() {
  name_.clear();
  written_id_.clear();
  reached_arguments_ = false;
  input_.take_met_end();
  bool complete = co_await input_.take(form_.open);
  if (complete) complete = co_await (form_.codec == Codec::kJsonObject ? json_object_call() : named_call());
  if (complete && co_await close_call()) {
    finish_call();
    co_return true;
  }
  const bool cut = input_.take_met_end() && input_.cut_short();
  const bool names_a_tool = !name_.empty() && reading_.tools.any_begins_with(name_);
  const bool was_a_call = output_.in_call() || (reached_arguments_ && trust_ == Trust::kMarked) ||
                          (cut && (std::min(trust_, form_.trust) == Trust::kMarked || names_a_tool));
  if (cut && !output_.in_call() && reading_.tools.has(name_)) reading_.start_call(name_, written_id_);
  output_.leave_call();
  if (!was_a_call) co_return false;
  co_return co_await skip_broken_call(cut);
}

Task CallReader::name() {
  co_await input_.skip_space();
  for (int byte = co_await input_.peek(); byte != Input::kEnd; byte = co_await input_.peek()) {
    if (!is_name_byte(byte) && !reading_.tools.any_begins_with(name_ + static_cast<char>(byte))) break;
    if (name_.size() == kLongestName) co_return false;
    name_ += static_cast<char>(byte);
    input_.advance();
  }
  name_.resize(trim_end(name_).size());
  if (reading_.dialect.ids == CallIds::kInName) {
    if (const size_t colon = name_.rfind(':'); colon != std::string::npos) {
      written_id_ = name_;
      name_.resize(colon);
    }
  }
  if (!reading_.tools.has(name_) && name_.starts_with("functions.")) name_.erase(0, name_.find('.') + 1);
  if (reading_.dialect.ids == CallIds::kNineLetters && co_await input_.take("[CALL_ID]")) {
    while (is_name_byte(co_await input_.peek())) input_.advance();
  }
  co_return name_is_believable();
}

// A made-up name in a proper call is passed on: the client's error is how the model learns of it.
bool CallReader::name_is_believable() const {
  return !name_.empty() && (trust_ == Trust::kMarked || reading_.tools.has(name_));
}

Task CallReader::named_call() {
  if (!co_await name()) co_return false;
  const bool closed_name = co_await input_.take(form_.name_close);
  co_await input_.skip_space();
  const size_t offset = input_.position();
  const bool forgiving = trust_ != Trust::kNearMiss;
  if (form_.codec == Codec::kTagged) {
    if (!closed_name) co_return false;
    if (!co_await input_.sees(form_.tags.key_open) && !co_await input_.sees(form_.tags.end)) co_return false;
    begin_arguments(offset);
    TaggedReader reader(input_, form_, reading_.tools, name_);
    co_return co_await reader.arguments(output_.arguments());
  }
  if (forgiving && co_await input_.sees(form_.close)) {
    output_.arguments() = "{";
    co_return true;
  }
  const int opener = co_await input_.peek();
  if (form_.codec == Codec::kPython) {
    if (!co_await sees_python_arguments()) co_return false;
  } else if (opener != '{' && (opener != '(' || form_.codec != Codec::kGemma)) {
    co_return false;
  }
  begin_arguments(offset);
  const Syntax syntax = form_.codec == Codec::kGemma    ? Syntax::kGemma
                        : form_.codec == Codec::kPython ? Syntax::kPython
                                                        : Syntax::kJson;
  ValueReader reader(input_, syntax, forgiving, trim(form_.close));
  co_return co_await reader.arguments(output_.arguments());
}

// `()` or `(key=`, where prose would have `(word)`.
Task CallReader::sees_python_arguments() {
  const size_t start = input_.position();
  if (!co_await input_.take("(")) co_return false;
  co_await input_.skip_space();
  bool found = co_await input_.at(")");
  while (!found && is_name_byte(co_await input_.peek())) input_.advance();
  if (!found) found = co_await input_.take("=");
  input_.rewind(start);
  co_return found || trust_ == Trust::kMarked;
}

Task CallReader::json_object_call() {
  if (!co_await input_.take("{")) co_return false;
  ValueReader reader(input_, Syntax::kJson);
  bool has_arguments = false;
  while (!has_arguments || name_.empty()) {
    co_await input_.skip_space();
    const int quote = co_await input_.peek();
    if (quote != '"' && quote != '\'') break;
    std::string text;
    if (!co_await reader.value(text) || !co_await input_.take(":")) co_return false;
    co_await input_.skip_space();
    const std::string key = string_of(std::exchange(text, {}));
    if ((key == "arguments" || key == "parameters") && !has_arguments) {
      has_arguments = true;
      if (!co_await json_arguments()) co_return false;
    } else {
      const bool expected = key == "name" || key == "id" || key == "type";
      if (!expected && trust_ != Trust::kMarked) co_return false;
      const bool whole = co_await reader.value(text);
      if (key == "name") name_ = string_of(whole ? text : text + '"');
      if (!whole || (key == "name" && !name_is_believable())) co_return false;
    }
    if ((!has_arguments || name_.empty()) && !co_await input_.take(",")) break;
  }
  if (!name_is_believable() || (!has_arguments && trust_ != Trust::kMarked)) co_return false;
  if (!has_arguments) output_.arguments() = "{";
  // Members that follow, such as an id, say nothing more.
  for (std::string ignored; co_await input_.take(",");) {
    co_await input_.skip_space();
    if (!co_await input_.at("\"") || !co_await reader.value(ignored) || !co_await input_.take(":")) break;
    co_await input_.skip_space();
    if (!co_await reader.value(ignored)) break;
  }
  if (co_await input_.take("}")) co_return true;
  co_return has_arguments&& trust_ != Trust::kNearMiss && !(co_await input_.sees_end() && input_.cut_short());
}

Task CallReader::json_arguments() {
  ValueReader reader(input_, Syntax::kJson, trust_ != Trust::kNearMiss, trim(form_.close));
  if (co_await input_.at("{")) {
    if (!name_.empty()) begin_arguments(input_.position());
    co_return co_await reader.arguments(output_.arguments());
  }
  // Some models write null, or the object inside a string as the API has it.
  std::string written;
  if (!co_await reader.value(written)) co_return false;
  const std::optional<std::string> object =
      written == "null" || written == "\"\"" ? "{}" : literal_to_json(string_of(written));
  if (!object || !object->starts_with('{')) co_return false;
  output_.arguments() = object->substr(0, object->size() - 1);
  co_return true;
}

void CallReader::begin_arguments(size_t offset) {
  reached_arguments_ = true;
  if (reading_.tools.empty()) return;
  if (trust_ != Trust::kNearMiss) reading_.start_call(name_, written_id_);
  // A near miss in the model's own codec can be steered back to its own form.
  const CallForm& form = form_.trust == Trust::kNearMiss ? reading_.dialect.forms[0] : form_;
  if (form.codec != form_.codec) return;
  reading_.opening =
      Opening{Opening::Kind::kCall, std::string(form.section_open) + call_head(reading_.dialect, form, name_),
              offset};
}

// The arguments are complete, so only the length limit can keep this from being a call.
Task CallReader::close_call() {
  if (trim(form_.close).empty()) co_return true;
  const size_t start = input_.position();
  while (true) {
    input_.take_met_end();
    if (co_await input_.take(form_.close)) co_return true;
    if (input_.take_met_end()) {
      co_await input_.skip_rest();
      co_return !input_.cut_short();
    }
    if (!co_await input_.take("}") && !co_await input_.take("]")) break;
  }
  input_.rewind(start);
  co_return true;
}

void CallReader::finish_call() {
  reading_.opening.reset();
  if (reading_.tools.empty()) {
    // Nobody could run it, and it is no answer.
    output_.marker();
    for (const char byte : "\n" + name_ + " " + output_.arguments() + "}")
      output_.text(Channel::kReasoning, byte);
    output_.leave_call();
    return;
  }
  if (!output_.in_call()) reading_.start_call(name_, written_id_);
  output_.end_call();
  if (trust_ == Trust::kNearMiss) ++reading_.recovered_calls;
}

Task CallReader::skip_broken_call(bool to_the_end) {
  output_.marker();
  reading_.opening.reset();
  if (to_the_end) co_await input_.skip_rest();
  const std::string_view close = trim(!form_.close.empty() ? form_.close : form_.tags.end);
  const std::string_view next = first_part(form_.open);
  while (co_await input_.peek() != Input::kEnd) {
    if (co_await input_.at(close)) {
      input_.advance(close.size());
      break;
    }
    if (co_await input_.at(next) ||
        (form_.section_close.size() > 1 && co_await input_.at(trim(form_.section_close))))
      break;
    input_.advance();
  }
  co_return true;
}

}  // namespace sluice::chat
