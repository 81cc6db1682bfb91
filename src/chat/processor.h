// A model's text side: conversations to prompts, and a Reply for each sequence.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/assets.h"
#include "chat/reply.h"
#include "sluice/conversation.h"
#include "text/tokenizer.h"

namespace sluice::chat {

// The server's flags.
struct Options {
  std::string chat_template;            // a template's text, in place of the checkpoint's
  std::string tool_call_parser;         // empty: detected from the template
  std::string reasoning_parser;         // likewise
  std::string default_template_kwargs;  // a JSON object, or empty
  std::string reasoning_start;          // --reasoning-config's markers; the end may hold a phrase too
  std::string reasoning_end;
  std::string content_format = "auto";  // or "string", or "openai" for a list of parts
  bool escape_control_tokens = true;    // control tokens spelled in a message stay text
  bool close_runaway_reasoning = true;  // reasoning that loops, or leaves no room to answer, is closed
  bool constrain_tool_calls = true;     // a grammar holds a call that the model opens by itself
};

struct Prompt {
  std::string text;
  std::vector<Token> tokens;
  std::vector<int> snapshot_hints;  // for engine::Request
  bool starts_in_reasoning = false;
  bool may_open_reasoning = false;
  std::string prefill;      // the end of `text` that is already part of the reply
  std::vector<int> images;  // the conversation's that it shows, in the order in which it shows them
};

// Any thread may call any method. A fault in a request is a RequestError.
class Processor {
 public:
  // Throws std::runtime_error with one line: a broken tokenizer or template, an unknown parser name.
  Processor(Assets assets, const Options& options);
  ~Processor();

  const text::Tokenizer& tokenizer() const;
  // The checkpoint's and the dialect's, for SamplingParams::stop_tokens unless `ignore_eos`.
  std::span<const Token> stop_tokens() const;
  // Empty for a base model, which `render` then refuses.
  const std::string& chat_template() const;
  // Such as "gemma4" or "harmony"; "none" where the template shows no way to call a tool.
  std::string_view dialect_name() const;
  // One line for the log: the dialect, the reasoning markers and how they were chosen.
  std::string describe() const;

  // `image_text` is how the model's template spells an image. A prompt of many times `most_tokens` throws
  // text::TooManyTokens.
  Prompt render(const Conversation& conversation, std::string_view image_text = {},
                size_t most_tokens = SIZE_MAX) const;

  // Both may compile a grammar, so keep them off the I/O and engine threads. Call once for each of `n`
  // choices. The Processor must outlive the Reply.
  std::shared_ptr<Reply> chat_reply(const Conversation& conversation, const Prompt& prompt,
                                    const ReplyOptions& options) const;
  // A plain completion: every token is text.
  std::shared_ptr<Reply> text_reply(std::span<const Token> prompt, const ReplyOptions& options) const;

  // The messages of a gpt-oss prompt, as a JSON array in the form of the `openai-harmony` package.
  std::string harmony_input_messages(const Conversation& conversation) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// Likewise, the messages in a gpt-oss Reply's `raw`.
std::string harmony_output_messages(std::string_view raw);

}  // namespace sluice::chat
