#include "chat/parser/input.h"

#include "chat/white_space.h"

namespace sluice::chat {

void Input::push(std::string_view bytes) {
  text_ += bytes;
  wake();
}

void Input::close(bool truncated) {
  closed_ = true;
  truncated_ = truncated;
  wake();
}

void Input::wake() {
  if (pending_ == nullptr || !pending_->await_ready()) return;
  pending_ = nullptr;
  parser_.resume();
}

bool Input::Lookahead::await_ready() const {
  if (input.closed_) return true;
  if (offset >= input.text_.size()) return false;
  const std::string_view known = std::string_view(input.text_).substr(offset, literal.size());
  return known.size() == literal.size() || !literal.starts_with(known);
}

void Input::Lookahead::await_suspend(std::coroutine_handle<> parser) const {
  input.pending_ = this;
  input.parser_ = parser;
}

int Input::ByteLookahead::await_resume() const {
  if (offset < input.text_.size()) return static_cast<unsigned char>(input.text_[offset]);
  input.hit_end_ = true;
  return kEnd;
}

bool Input::LiteralLookahead::await_resume() const {
  const std::string_view known =
      std::string_view(input.text_).substr(std::min(offset, input.text_.size()), literal.size());
  if (known.size() < literal.size() && literal.starts_with(known)) input.hit_end_ = true;
  return !literal.empty() && known == literal;
}

Task Input::skip_space(std::string* skipped) {
  const size_t start = position_;
  while (is_space(co_await peek())) advance();
  if (skipped != nullptr) *skipped += since(start);
  co_return position_ > start;
}

Task Input::take(std::string_view marker) {
  const size_t start = position_;
  bool between_parts = true;
  for (const char wanted : trim(marker)) {
    if (is_space(wanted)) {
      between_parts = true;
      continue;
    }
    if (between_parts || wanted == '<') co_await skip_space();
    between_parts = wanted == '>' || wanted == ']' || wanted == '[';
    const int byte = co_await peek();
    if (byte == static_cast<unsigned char>(wanted) || (wanted == '"' && byte == '\'')) {
      advance();
    } else if (wanted != '"') {
      rewind(start);
      co_return false;
    }
  }
  co_return true;
}

Task Input::sees(std::string_view marker) {
  const size_t start = position_;
  if (trim(marker).empty()) co_return false;
  const bool found = co_await take(marker);
  rewind(start);
  co_return found;
}

Task Input::sees_end() {
  const size_t start = position_;
  co_await skip_space();
  const int next = co_await peek();
  rewind(start);
  co_return next == kEnd;
}

Task Input::skip_rest() {
  while (co_await peek() != kEnd) advance();
  co_return true;
}

void Input::rewind(size_t position) {
  furthest_ = std::max(furthest_, position_);
  reread_ += position_ - position;
  position_ = position;
}

}  // namespace sluice::chat
