#include "chat/parser/markdown.h"

#include <cctype>

#include "chat/white_space.h"

namespace sluice::chat {

void Markdown::add(char byte) {
  if (run_ > 0 && byte != last_) end_run(byte);
  if (byte == '`' || byte == '~') {
    ++run_;
  } else if (byte == '\n') {
    blank_line_ = true;
    on_opening_line_ = false;
    span_ = 0;
  } else if (!is_space(byte)) {
    blank_line_ = false;
  }
  if (byte != ' ') after_word_ = std::isalnum(static_cast<unsigned char>(byte)) != 0;
  last_ = byte;
}

void Markdown::end_run(char next) {
  if (fence_ > 0) {
    const bool may_close = blank_line_ || on_opening_line_ || next == '\n';
    if (last_ == fence_byte_ && run_ >= fence_ && may_close) fence_ = 0;
  } else if (run_ >= 3 && blank_line_) {
    fence_ = run_;
    fence_byte_ = last_;
    on_opening_line_ = true;
  } else if (last_ == '`' && (span_ == 0 || span_ == run_)) {
    span_ = run_ - span_;
  }
  run_ = 0;
  blank_line_ = false;
}

bool Markdown::quoting() const {
  Markdown settled = *this;
  if (run_ > 0) settled.end_run('\n');
  return settled.fence_ > 0 || settled.span_ > 0;
}

}  // namespace sluice::chat
