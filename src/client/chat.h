// `sluice chat`: a conversation in the terminal with any OpenAI-compatible server.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>

namespace sluice::client {

// Named after the flags of `vllm chat`.
struct ChatOptions {
  std::string url = "http://127.0.0.1:8000/v1";  // with or without /v1
  std::string api_key;
  std::string model_name;  // empty: the first that the server lists
  std::string system_prompt;
  std::optional<std::string> quick;  // send this one message, print the reply and leave
};

// Writes and flushes `text` without its control characters: a model must not be able to drive the terminal.
void print(std::ostream& out, std::string_view text);

// Reads one message a line until `in` ends. Replies go to `out`; prompts, reasoning and errors to `notes`.
// Returns the exit status. Throws std::runtime_error, with one line, when the server cannot be reached.
int run_chat(const ChatOptions& options, std::istream& in, std::ostream& out, std::ostream& notes);

}  // namespace sluice::client
