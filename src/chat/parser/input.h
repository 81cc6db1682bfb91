// The model's output so far, and a reader's place in it.
#pragma once

#include <coroutine>
#include <string>
#include <string_view>

#include "chat/parser/task.h"

namespace sluice::chat {

class Input {
 public:
  static constexpr int kEnd = -1;

  // Both run the waiting reader as far as it can now go.
  void push(std::string_view bytes);
  void close(bool cut_short);

  struct Question {
    Input& input;
    size_t offset;
    std::string_view literal;  // empty to ask for one byte

    bool await_ready() const;
    void await_suspend(std::coroutine_handle<> reader) const;
  };
  struct ByteQuestion : Question {
    int await_resume() const;
  };
  struct LiteralQuestion : Question {
    bool await_resume() const;
  };

  // Awaited, gives the byte `ahead` of the cursor, or kEnd.
  ByteQuestion peek(size_t ahead = 0) { return {{*this, position_ + ahead, {}}}; }
  // Awaited, says whether `literal` is there. An empty one never is.
  LiteralQuestion at(std::string_view literal, size_t ahead = 0) {
    return {{*this, position_ + ahead, literal}};
  }

  // Appends the white space to `skipped`, if given.
  Task skip_space(std::string* skipped = nullptr);
  // Reads a dialect's marker and the white space before it, or does not move.
  Task take(std::string_view marker);
  // Like `take`, but never moves.
  Task sees(std::string_view marker);
  // Whether only white space is left.
  Task sees_end();
  Task skip_rest();

  void advance(size_t count = 1) { position_ += count; }
  size_t position() const { return position_; }
  void rewind(size_t position);
  // False while so much has been read twice that more guesses would make the time grow faster than the text.
  bool can_afford_guess() const { return reread_ <= 8 * std::max(furthest_, position_) + 4096; }

  std::string_view since(size_t start) const {
    return std::string_view(text_).substr(start, position_ - start);
  }
  // Known once kEnd has been seen: the model had more to say.
  bool cut_short() const { return cut_short_; }
  // Whether a question has run into the end of the text since the last call.
  bool take_met_end() { return std::exchange(met_end_, false); }

 private:
  void wake();

  std::string text_;
  size_t position_ = 0;
  size_t furthest_ = 0;
  size_t reread_ = 0;
  bool closed_ = false;
  bool cut_short_ = false;
  bool met_end_ = false;
  const Question* question_ = nullptr;
  std::coroutine_handle<> reader_;
};

}  // namespace sluice::chat
