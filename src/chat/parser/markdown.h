// Tracks just enough Markdown to tell whether the next byte is inside code.
#pragma once

namespace sluice::chat {

class Markdown {
 public:
  void add(char byte);

  // Inside a code fence or a code span.
  bool quoting() const;
  bool at_line_start() const { return blank_line_ && run_ == 0; }
  // After a word and a space, where a marker is more likely mentioned in prose than used.
  bool inside_sentence() const { return after_word_ && last_ == ' '; }
  char last() const { return last_; }

 private:
  void end_run(char next);

  char last_ = '\n';
  bool blank_line_ = true;  // up to the run, if there is one
  bool after_word_ = false;
  int run_ = 0;  // of backticks or tildes, ending in `last_`
  int span_ = 0;
  int fence_ = 0;
  char fence_byte_ = 0;
  bool on_opening_line_ = false;
};

}  // namespace sluice::chat
