// Replays recorded output in place of a model, for --replay.
#pragma once

#include <string_view>
#include <vector>

#include "chat/processor.h"

namespace sluice::chat {

class Script {
 public:
  // The Processor must outlive the Script.
  Script(const Processor& processor, std::string_view raw);

  // The next token for `reply` to accept, or a stop token at the end of the recording. When the reply forces
  // a marker, the script emits it and resumes after that marker's next occurrence in the recording. A
  // recording that violates a grammar is still followed, so that a recorded failure reproduces unchanged.
  Token next(Reply& reply);

 private:
  void skip_to(const Reply::Forced& forced);

  const Processor& processor_;
  std::vector<Token> tokens_;
  size_t position_ = 0;
  size_t forced_until_ = 0;  // tokens before this index are the forced text
};

}  // namespace sluice::chat
