// The routes that turn generated tokens into a reply, and the one that says how this server renders.
#include <fmt/format.h>

#include "api/derender.h"
#include "engine/kv_cache/digest.h"
#include "llm/validation/requests.h"
#include "server/body.h"

namespace sluice::server {
namespace {

namespace json = api::json;

api::Derenderer::Parser parser_of(std::shared_ptr<chat::Reply> reply, const llm::InputProcessor& inputs) {
  return
      [reply = std::move(reply), &inputs](std::span<const Token> tokens, std::optional<FinishReason> finish) {
        inputs.check_tokens(tokens, "token_ids");
        for (const Token token : tokens) reply->accept(token);
        if (finish) reply->finish(*finish);
        return reply->take_events();
      };
}

api::Derenderer::Prompt derender_prompt(llm::AsyncLLM& model, const GenerateRequest& request,
                                        const Input& input, std::vector<Token> tokens) {
  const llm::InputProcessor& inputs = model.inputs();
  llm::validate(request);
  inputs.check_tokens(tokens, "prompt_token_ids");
  const auto* conversation = std::get_if<Conversation>(&input);
  const auto* ids = std::get_if<std::vector<Token>>(&input);
  chat::Prompt prompt;
  if (tokens.empty()) {
    // No prompt at all is known if the original request is left out too.
    if (ids == nullptr || !ids->empty()) prompt = inputs.render_to_fit(input, request);
  } else if (conversation != nullptr) {
    prompt = inputs.chat().from_tokens(*conversation, std::move(tokens));
  } else {
    if (const auto* text = std::get_if<TextInput>(&input)) prompt.text = text->text;
    prompt.tokens = std::move(tokens);
  }
  RenderedPrompt rendered{prompt.tokens};
  if (request.wants_transcript)
    rendered.transcript.text =
        prompt.text.empty() ? inputs.tokenizer().decode(prompt.tokens, false) : prompt.text;
  // A reply is made from a conversation alone, or else from the prompt's tokens.
  Input source = conversation != nullptr ? input : Input(TextInput());
  return {std::move(rendered), [&model, &request, source = std::move(source), prompt = std::move(prompt)] {
            return parser_of(model.generator().make_reply(request, source, prompt), model.inputs());
          }};
}

template <json::object (*kDerender)(const api::Field&, const api::Context&, const api::Derenderer&)>
HttpResponse derender(const RouteContext& http) {
  const Body body(http);
  llm::AsyncLLM& model = http.serving.async_llm();
  const api::Derenderer derenderer{
      .max_model_len = model.inputs().max_model_len(),
      .max_logprobs = model.args().model.max_logprobs,
      .bytes = [&](Token token) { return std::string(model.inputs().tokenizer().bytes(token)); },
      .prompt = std::bind_front(derender_prompt, std::ref(model))};
  return json_response(kDerender(body.field, body.context, derenderer));
}

std::string hash_of(std::string_view text) {
  std::string digits;
  for (const std::byte byte : engine::extend({}, text))
    digits += fmt::format("{:02x}", static_cast<int>(byte));
  return digits;
}

std::string tokenizer_hash(const text::Tokenizer& tokenizer) {
  // It stands in for the merges and the normalizer, which the vocabulary does not show.
  constexpr std::string_view kProbe = " The 12345 TIDES\tof  Ko\u0308ln\r\n\n\u6F6E, can't \U0001F30A";
  std::string facts = fmt::format("{}", fmt::join(tokenizer.encode(kProbe, true), ","));
  for (Token token = 0; token < tokenizer.size(); ++token)
    facts.append(tokenizer.is_special(token) ? "\xFE" : "\xFF").append(tokenizer.bytes(token));
  return hash_of(facts);
}

json::object to_object(const std::map<std::string, std::string>& entries) {
  json::object object;
  for (const auto& [key, value] : entries) object[key] = value;
  return object;
}

// The manifest is what the fingerprint is made from, so that an operator can see where two servers differ.
HttpResponse render_fingerprint(const RouteContext& http) {
  const llm::AsyncLLM& model = http.serving.async_llm();
  const chat::Processor& chat = model.inputs().chat();
  const ChatConfig& config = model.args().chat;
  json::object flags{{"chat_template", chat.chat_template()},
                     {"chat_template_content_format", static_cast<int>(config.chat_template_content_format)},
                     {"default_chat_template_kwargs", config.default_chat_template_kwargs},
                     {"reasoning_parser", config.reasoning_parser},
                     {"reasoning_start_str", config.reasoning_start_str},
                     {"reasoning_end_str", config.reasoning_end_str},
                     {"reasoning_effort_map", to_object(config.reasoning_effort_map)},
                     {"exclude_tools_when_tool_choice_none", config.exclude_tools_when_tool_choice_none},
                     {"escape_control_tokens", config.escape_control_tokens},
                     {"anthropic_disabled_thinking_effort", config.anthropic_disabled_thinking_effort},
                     {"tokenizer_mode", config.tokenizer_mode}};
  const json::object manifest{{"version", SLUICE_VERSION},
                              {"tokenizer", tokenizer_hash(chat.tokenizer())},
                              {"special_tokens", to_object(model.special_tokens())},
                              {"dialect", chat.dialect_name()},
                              {"flags", std::move(flags)}};
  return json_response(
      {{"render_fingerprint", "rf1:" + hash_of(api::to_json(manifest))}, {"manifest", manifest}});
}

}  // namespace

std::vector<Route> derender_routes() {
  return {
      {"POST", "/v1/chat/completions/derender", AccessLevel::kUser, false, derender<api::derender_chat>,
       "A generate response as a chat completion", Capability::kRender},
      {"POST", "/v1/completions/derender", AccessLevel::kUser, false, derender<api::derender_completion>,
       "Generate responses as a completion", Capability::kRender},
      {"GET", "/inference/v1/render_fingerprint", AccessLevel::kUser, false, render_fingerprint,
       "A hash of the tokenizer, the chat template and their settings", Capability::kRender},
  };
}

}  // namespace sluice::server
