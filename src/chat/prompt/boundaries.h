// Finds boundaries in a rendered prompt: the ends of prefixes that later prompts are likely to share, and the
// start of the reply.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chat/processor.h"
#include "chat/prompt/renderer.h"

namespace sluice::chat {

class PromptBoundaries {
 public:
  // Renders probe conversations to learn the text that opens a turn.
  PromptBoundaries(const Renderer& renderer, const Dialect& dialect, const Escaper& escaper);

  // Ascending offsets: the end of system prompt and tools, of the last user message, and of the history.
  std::vector<size_t> shared_prefixes(std::string_view text, const Conversation& conversation) const;

  // Sets the prompt's `prefill`, `starts_in_reasoning` and `may_open_reasoning`.
  void find_reply_start(std::string_view text, const Conversation& conversation, Prompt& prompt) const;

  // What the template writes between an assistant's answer and the next user's words. Empty if the same
  // marker also comes inside a turn.
  const std::string& after_answer() const { return after_answer_; }

 private:
  size_t open_reasoning_at(std::string_view text) const;
  std::string first_words(const Message& message) const;

  const Dialect& dialect_;
  const Escaper& escaper_;
  std::string before_user_;       // what precedes any user message
  std::string before_assistant_;  // what follows one, both in history and in the generation prompt
  std::string after_answer_;
};

}  // namespace sluice::chat
