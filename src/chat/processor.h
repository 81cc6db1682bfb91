// The text front end of a model: applies the chat template, tokenizes, and creates a Reply for each sequence.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/assets.h"
#include "chat/reply.h"
#include "sluice/conversation.h"
#include "sluice/generate_request.h"
#include "text/tokenizer.h"

namespace sluice::chat {

// Chat settings that apply to every request.
struct Options {
  std::string chat_template;            // a template's text, in place of the checkpoint's
  std::string tool_call_parser;         // empty: detected from the template
  std::string reasoning_parser;         // likewise
  std::string default_template_kwargs;  // a JSON object, or empty
  std::string reasoning_start;          // from --reasoning-config; the end may include a phrase
  std::string reasoning_end;
  std::string content_format = "auto";  // or "string", or "openai" for a list of parts
  bool escape_control_tokens = true;    // control tokens typed in a message are tokenized as text
  bool close_runaway_reasoning = true;  // force-close reasoning that loops or leaves no room to answer
  bool constrain_tool_calls = true;     // apply the tool call grammar under `tool_choice: "auto"` too
  std::map<std::string, std::string> reasoning_effort_map;
  std::string disabled_thinking_effort = "auto";  // or "none" or "low"
  std::string tokenizer_mode;                     // may name a built-in prompt format
  std::vector<std::filesystem::path> dialect_files;
  bool disable_any_whitespace = false;  // these three are StructuredOutputsConfig's
  bool disable_additional_properties = false;
  bool enable_in_reasoning = false;
  bool trust_request_chat_template = false;
  double grammar_timeout_seconds = 10;  // for all the compiling that one grammar needs
  // Gets a line for the log, on any thread. May be empty.
  std::function<void(const std::string&)> warn;
};

struct Prompt {
  std::string text;
  std::vector<Token> tokens;
  std::vector<int> snapshot_hints;  // for engine::Request
  bool starts_in_reasoning = false;
  bool may_open_reasoning = false;
  std::string prefill;      // the suffix of `text` that is already part of the reply
  std::vector<int> images;  // indices into Conversation::images, in prompt order
};

// Thread-safe. An invalid request throws RequestError.
class Processor {
 public:
  // Throws std::runtime_error with one line: a broken tokenizer or template, an unknown parser name.
  Processor(Assets assets, const Options& options);
  ~Processor();

  const text::Tokenizer& tokenizer() const;
  // The checkpoint's and the dialect's stop tokens, which end a reply unless `ignore_eos` is set.
  std::span<const Token> stop_tokens() const;
  // Empty for a base model, which `render` then refuses.
  const std::string& chat_template() const;
  // Such as "gemma4" or "harmony"; "none" if the chat template has no tool call format.
  std::string_view dialect_name() const;
  // Whether it parses tool calls or reasoning in every chat's reply.
  bool has_parser() const;
  // One line for the log: the dialect and how it was chosen, the reasoning markers, and what the chat
  // template lacks.
  std::string describe() const;

  // Applies the chat template and tokenizes. `image_text` is the model's image placeholder. Throws
  // text::TooManyTokens for a prompt many times longer than `max_tokens`.
  Prompt render(const Conversation& conversation, std::string_view image_text = {},
                size_t max_tokens = SIZE_MAX) const;
  // For a conversation that has been rendered before. Of its messages, only a continued last one is read.
  Prompt from_tokens(const Conversation& conversation, std::vector<Token> tokens) const;
  // For an input that has a `suffix`. Throws likewise.
  Prompt render_infill(const TextInput& input, size_t max_tokens = SIZE_MAX) const;
  bool supports_infill() const;

  // Both may compile a grammar, so keep them off the I/O and engine threads. Call once for each of `n`
  // choices. The Processor must outlive the Reply.
  std::shared_ptr<Reply> chat_reply(const Conversation& conversation, const Prompt& prompt,
                                    const ReplyOptions& options) const;
  // For /v1/completions: no reasoning or tool parsing.
  std::shared_ptr<Reply> text_reply(std::span<const Token> prompt, const ReplyOptions& options) const;

  // The messages of a gpt-oss prompt, as a JSON array in the form of the `openai-harmony` package.
  std::string harmony_input_messages(const Conversation& conversation) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// The dialect that a Processor would have. With no chat template, that of the model type's published models.
std::string dialect_name(Assets assets, const Options& options);

// The messages in a gpt-oss Reply's `raw`, in the same form as `harmony_input_messages`.
std::string harmony_output_messages(std::string_view raw);

}  // namespace sluice::chat
