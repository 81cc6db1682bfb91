// A chat request whose `model` names a dialect. It is rendered, its grammars are compiled, and the reply is
// sampled at random under the grammar bitmasks.
#include <map>
#include <random>

#include "api/chat_completions.h"
#include "chat/parse.h"
#include "chat/processor.h"
#include "fuzz/events.h"
#include "sluice/error.h"
#include "text/byte_tokenizer.h"

using namespace sluice;

namespace {

constexpr int kMaxTokens = 120;

constexpr std::string_view kTemplate =
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ m.tool_calls | default([]) | tojson }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% "
    "endif %}";

std::map<std::string_view, chat::Processor> make_processors() {
  std::map<std::string_view, chat::Processor> processors;
  for (const char* dialect : {"hermes", "qwen3_coder", "gemma4", "glm47", "pythonic", "harmony"}) {
    chat::Assets assets{
        .tokenizer_json = text::byte_tokenizer_json(
            {"<|im_end|>", "<|im_start|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>",
             "<|return|>", "<|constrain|>"},
            {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", "<|\"|>"}),
        .chat_template =
            std::string(dialect == std::string_view("harmony") ? "{# <|channel|><|message|> #}" : kTemplate),
        .special_tokens = {{"eos_token", "<|im_end|>"}}};
    processors.try_emplace(dialect, std::move(assets), chat::Options{.tool_call_parser = dialect});
  }
  return processors;
}

// Returns the finish reason that the engine would report.
FinishReason sample_at_random(chat::Reply& reply, int vocabulary, unsigned seed) {
  std::minstd_rand random(seed);
  std::vector<uint32_t> mask((vocabulary + 31) / 32);
  for (int count = 0; count < kMaxTokens; ++count) {
    std::vector<text::Token> allowed;
    bool masked = false;
    try {
      masked = reply.mask(mask);
    } catch (const std::runtime_error&) {
      return FinishReason::kFailed;  // a grammar that is too costly, or leads nowhere
    }
    for (text::Token token = 0; token < vocabulary; ++token) {
      if (!masked || (mask[token / 32] >> (token % 32) & 1) != 0) allowed.push_back(token);
    }
    if (allowed.empty()) return FinishReason::kFailed;
    const Verdict verdict = reply.accept(allowed[random() % allowed.size()]);
    fuzz::require(verdict != Verdict::kFail, "a token that the mask allows is accepted");
    if (verdict == Verdict::kStop) return FinishReason::kStop;
  }
  return FinishReason::kLength;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto processors = make_processors();
  std::shared_ptr<chat::Reply> reply;
  int vocabulary = 0;
  try {
    const api::json::value value = api::parse_object(fuzz::as_text(data, size), "the body");
    const api::Field body(value);
    const auto found = processors.find(body["model"].text());
    if (found == processors.end()) return -1;
    const chat::Processor& processor = found->second;
    const GenerateRequest request = api::read_chat_completion(body, {.model = "model"}).request;
    const auto& conversation = std::get<Conversation>(request.inputs.front());
    reply = processor.chat_reply(
        conversation, processor.render(conversation),
        {.sampling = {.stop = request.sampling.stop, .max_tokens = kMaxTokens}, .format = request.format});
    vocabulary = processor.tokenizer().size();
  } catch (const RequestError&) {
    return 0;
  }
  reply->finish(sample_at_random(*reply, vocabulary, size));
  const std::vector<Event> events = reply->take_events();
  fuzz::require_well_formed(events);
  api::parse_object(chat::summarize(events), "the turn");
  return 0;
}
