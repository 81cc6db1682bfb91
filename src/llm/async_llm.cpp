#include "llm/async_llm.h"

#include <fmt/core.h>

#include "sluice/error.h"

namespace sluice::llm {
namespace {

std::vector<Token> stop_tokens(const InputProcessor& inputs, const std::vector<std::string>& spellings) {
  std::vector<Token> tokens(inputs.chat().stop_tokens().begin(), inputs.chat().stop_tokens().end());
  for (const std::string& spelling : spellings) {
    if (const std::optional<Token> token = inputs.tokenizer().find(spelling)) tokens.push_back(*token);
  }
  // A tokenizer from elsewhere may know tokens that this model cannot produce.
  std::erase_if(tokens, [&](Token token) { return token >= inputs.vocab_size(); });
  return tokens;
}

std::unique_ptr<Recorder> make_recorder(const std::filesystem::path& file) {
  return file.empty() ? nullptr : std::make_unique<Recorder>(file);
}

}  // namespace

AsyncLLM::AsyncLLM(EngineArgs args, LoadedTokenizer tokenizer, LoadedModel model, StatLogger* stat_logger)
    : args_(std::move(args)),
      special_tokens_(std::move(tokenizer.special_tokens)),
      kv_cache_(model.kv_cache),
      inputs_(std::move(tokenizer.processor), std::move(model.images),
              {.max_model_len = model.max_model_len,
               .vocab_size = model.vocab_size,
               .defaults = std::move(tokenizer.sampling_defaults),
               .max_output_tokens = args_.model.override_generation_config.max_tokens,
               .exclude_tools_when_tool_choice_none = args_.chat.exclude_tools_when_tool_choice_none,
               .logprobs_mode = args_.model.logprobs_mode}),
      loras_(std::move(model.loras)),
      queue_(*model.engine, args_.scheduler, stat_logger),
      recorder_(make_recorder(args_.observability.record)),
      engine_(std::move(model.engine)) {
  if (model.pooler) {
    if (const auto pad = special_tokens_.find("pad_token"); pad != special_tokens_.end())
      model.pooler->pad_token = inputs_.tokenizer().find(pad->second);
    if (model.pooler->pad_token >= inputs_.vocab_size()) model.pooler->pad_token.reset();
    pooler_.emplace(inputs_, queue_, std::move(*model.pooler));
  } else if (model.speech) {
    transcriber_.emplace(inputs_.tokenizer(), queue_, std::move(*model.speech),
                         args_.multimodal.max_audio_seconds);
  } else {
    generator_.emplace(args_, inputs_, queue_, stop_tokens(inputs_, model.stop_tokens), loras_.get(),
                       recorder_.get());
  }
}

void AsyncLLM::refuse_task(std::string_view task) const {
  throw RequestError("model",
                     fmt::format("the model {} cannot {}; it is loaded for {}", args_.model.model, task,
                                 generates() ? "text generation"
                                 : pools()   ? "pooling"
                                             : "transcription"));
}

std::unique_ptr<RequestStream> AsyncLLM::submit(const GenerateRequest& request, SubmitOptions options) {
  return generator().submit(request, std::move(options));
}

std::vector<std::string> AsyncLLM::supported_tasks() const {
  if (args_.model.render_only) return {"render"};
  if (!pooler_) return {generates() ? "generate" : "transcription"};
  return pooler_->tasks();
}

Generator& AsyncLLM::generator() {
  if (!generator_) refuse_task("generate text");
  return *generator_;
}

const Pooler& AsyncLLM::pooler() const {
  if (!pooler_) refuse_task("embed, classify or score");
  return *pooler_;
}

const Transcriber& AsyncLLM::transcriber() const {
  if (!transcriber_) refuse_task("transcribe speech");
  return *transcriber_;
}

}  // namespace sluice::llm
