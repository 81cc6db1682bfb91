// The model's output so far, with the parser's cursor. Parsers await input that has not been generated yet.
#pragma once

#include <coroutine>
#include <string>
#include <string_view>

#include "chat/parser/task.h"

namespace sluice::chat {

class Input {
 public:
  static constexpr int kEnd = -1;

  // Both resume the suspended parser, which runs until it needs more input.
  void push(std::string_view bytes);
  void close(bool truncated);

  struct Lookahead {
    Input& input;
    size_t offset;
    std::string_view literal;  // empty to wait for one byte

    bool await_ready() const;
    void await_suspend(std::coroutine_handle<> parser) const;
  };
  struct ByteLookahead : Lookahead {
    int await_resume() const;
  };
  struct LiteralLookahead : Lookahead {
    bool await_resume() const;
  };

  // Awaitable: the byte at offset `ahead` from the cursor, or kEnd.
  ByteLookahead peek(size_t ahead = 0) { return {{*this, position_ + ahead, {}}}; }
  // Awaitable: whether `literal` is at offset `ahead` from the cursor. An empty literal never matches.
  LiteralLookahead at(std::string_view literal, size_t ahead = 0) {
    return {{*this, position_ + ahead, literal}};
  }

  // Appends the white space to `skipped`, if given.
  Task skip_space(std::string* skipped = nullptr);
  // Consumes a dialect's marker and the white space before it. Consumes nothing on a mismatch.
  Task take(std::string_view marker);
  // Like `take`, but never consumes.
  Task sees(std::string_view marker);
  // Whether only white space is left.
  Task sees_end();
  Task skip_rest();

  void advance(size_t count = 1) { position_ += count; }
  size_t position() const { return position_; }
  void rewind(size_t position);
  // False when so much has been re-read that more backtracking would make parsing superlinear.
  bool can_backtrack() const { return reread_ <= 8 * std::max(furthest_, position_) + 4096; }

  std::string_view since(size_t start) const {
    return std::string_view(text_).substr(start, position_ - start);
  }
  // Whether the output was cut off before the model ended its turn. Valid once kEnd has been seen.
  bool truncated() const { return truncated_; }
  // Whether a lookahead has hit the end of the output since the last call.
  bool take_hit_end() { return std::exchange(hit_end_, false); }

 private:
  void wake();

  std::string text_;
  size_t position_ = 0;
  size_t furthest_ = 0;
  size_t reread_ = 0;
  bool closed_ = false;
  bool truncated_ = false;
  bool hit_end_ = false;
  const Lookahead* pending_ = nullptr;
  std::coroutine_handle<> parser_;
};

}  // namespace sluice::chat
