// From a request's inputs to the prompts that the engine takes, and from its sampling parameters to complete
// ones.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "chat/processor.h"
#include "llm/multimodal/image_processor.h"
#include "sluice/generate_request.h"

namespace sluice::llm {

struct InputOptions {
  int max_model_len = 0;
  int vocab_size = 0;
  SamplingParams defaults;  // only its optional numbers are read
  std::optional<int> max_output_tokens;
  bool exclude_tools_when_tool_choice_none = false;
  LogprobsMode logprobs_mode = LogprobsMode::kRawLogprobs;
};

// Any thread may call any method. Those that render may take a while, and throw RequestError.
class InputProcessor {
 public:
  // `images` is null for a model that reads text only.
  InputProcessor(std::unique_ptr<chat::Processor> chat, std::unique_ptr<ImageProcessor> images,
                 InputOptions options)
      : chat_(std::move(chat)), images_(std::move(images)), options_(std::move(options)) {}

  const chat::Processor& chat() const { return *chat_; }
  const text::Tokenizer& tokenizer() const { return chat_->tokenizer(); }
  ImageProcessor* images() const { return images_.get(); }
  int max_model_len() const { return options_.max_model_len; }
  int vocab_size() const { return options_.vocab_size; }

  void check_tokens(std::span<const Token> tokens, const std::string& field) const;
  // With no regard to max_model_len.
  Prompt render(const Input& input, std::string_view cache_salt = {}) const {
    return render(input, cache_salt, SIZE_MAX);
  }
  // Truncated as the request asks, and refused if it leaves no room for output.
  Prompt render_to_fit(const Input& input, const GenerateRequest& request) const;
  // Fills in the defaults, and lowers `max_tokens` to what fits.
  SamplingParams resolve(const SamplingParams& requested, size_t prompt_tokens) const;

 private:
  Prompt render(const Input& input, std::string_view cache_salt, size_t max_tokens) const;
  ImageProcessor& require_images(size_t count) const;
  Prompt render_chat(const Conversation& conversation, std::string_view cache_salt, size_t max_tokens) const;

  std::unique_ptr<chat::Processor> chat_;
  std::unique_ptr<ImageProcessor> images_;
  InputOptions options_;
};

}  // namespace sluice::llm
