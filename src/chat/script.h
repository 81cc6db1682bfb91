// Recorded output that stands in for a model.
#pragma once

#include <string_view>
#include <vector>

#include "chat/processor.h"

namespace sluice::chat {

class Script {
 public:
  // The Processor must outlive the Script.
  Script(const Processor& processor, std::string_view raw);

  // The token for `reply` to accept next; a stop token once the text has run out. Where the reply forces a
  // marker, the script says it and goes on after that marker's next place in the text. Where the text breaks
  // a grammar it is still followed, so that a fault recorded elsewhere shows as it was.
  Token next(Reply& reply);

 private:
  void skip_to(const Reply::Forced& forced);

  const Processor& processor_;
  std::vector<Token> tokens_;
  size_t position_ = 0;
  size_t followed_until_ = 0;  // the tokens before this say what was forced
};

}  // namespace sluice::chat
