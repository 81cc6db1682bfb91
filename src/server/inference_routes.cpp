// The routes that read a prompt.
#include "api/chat_completions.h"
#include "api/choices_writer.h"
#include "api/completions.h"
#include "api/generate.h"
#include "api/infill.h"
#include "api/input_items.h"
#include "api/messages.h"
#include "api/query.h"
#include "server/body.h"
#include "server/reply_producer.h"
#include "server/routes.h"

namespace sluice::server {
namespace {

namespace json = api::json;
using api::Field;
using Reader = api::Call (*)(const Field&, const api::Context&);

template <Reader kRead, api::Protocol kProtocol = api::Protocol::kOpenAi>
HttpResponse generate(const RouteContext& http) {
  const Body body(http);
  api::Call call = kRead(body.field, body.context);
  call.request.adapter = body.adapter;
  call.request.cache_salt = body.cache_salt(call.request.cache_salt);
  body.read_routing(call);
  Origin origin = body.admit();
  origin.reply_id = call.writer->id();
  return respond_with(
      std::make_shared<ReplyProducer>(http.serving, std::move(call), kProtocol, std::move(origin)),
      body.streams());
}

api::Call read_invocation(const Field& body, const api::Context& context) {
  return body["messages"] ? api::read_chat_completion(body, context) : api::read_completion(body, context);
}

HttpResponse invoke(const RouteContext& http) {
  return http.serving.async_llm().pools() ? invoke_pooling(http) : generate<read_invocation>(http);
}

HttpResponse create_response(const RouteContext& http) {
  json::object fields = api::parse_object(std::exchange(http.request.body, {}), "the body");
  http.serving.responses().limit_request(fields);
  const Body body(http, std::move(fields));
  api::ResponseCall read = body.read_response();
  read.call.request.cache_salt = body.cache_salt();
  body.read_routing(read.call);
  return http.serving.responses().start(http.serving, std::move(read), body.streams(), body.admit());
}

HttpResponse get_response(const RouteContext& http) {
  StoredResponses& responses = http.serving.responses();
  const api::Query query(http.request.query);
  const std::optional<int> seen = query.integer("starting_after", 0);
  if (!query.boolean("stream").value_or(false)) return {200, responses.get(http.id).response};
  return responses.follow(http.id, seen ? static_cast<size_t>(*seen) + 1 : 0);
}

HttpResponse list_input_items(const RouteContext& http) {
  return json_response(api::input_item_page(http.id, http.serving.responses().get(http.id).input,
                                            api::Query(http.request.query)));
}

HttpResponse cancel_response(const RouteContext& http) {
  return {200, http.serving.responses().cancel(http.id)};
}

HttpResponse delete_response(const RouteContext& http) {
  http.serving.responses().erase(http.id);
  return json_response({{"id", http.id}, {"object", "response"}, {"deleted", true}});
}

HttpResponse count_response_tokens(const RouteContext& http) {
  const Body body(http);
  const chat::Prompt prompt =
      body.inputs().render(body.read_response().call.request.inputs.front(), body.cache_salt());
  return json_response({{"object", "response.input_tokens"}, {"input_tokens", prompt.tokens.size()}});
}

HttpResponse count_message_tokens(const RouteContext& http) {
  const Body body(http);
  return json_response(
      {{"input_tokens", body.inputs()
                            .render(api::read_messages_conversation(body.field, body.context.takes_images,
                                                                    body.context.chat_template),
                                    body.cache_salt())
                            .tokens.size()}});
}

HttpResponse tokenize(const RouteContext& http) {
  const Body body(http);
  const Field& field = body.field;
  const Input input =
      field["messages"]
          ? Input(api::read_chat_conversation(field, body.context.takes_images, body.context.chat_template))
          : TextInput{std::string(field["prompt"].required().text()),
                      field["add_special_tokens"].boolean().value_or(true)};
  const std::vector<Token> tokens = body.inputs().render(input, body.cache_salt()).tokens;
  json::object reply{{"count", tokens.size()},
                     {"max_model_len", body.inputs().max_model_len()},
                     {"tokens", api::id_array(tokens)},
                     {"token_strs", nullptr}};
  if (field["return_token_strs"].boolean().value_or(false)) {
    json::array& pieces = reply["token_strs"].emplace_array();
    for (const Token token : tokens) pieces.emplace_back(body.inputs().tokenizer().piece(token));
  }
  return json_response(std::move(reply));
}

HttpResponse detokenize(const RouteContext& http) {
  const Body body(http);
  const std::vector<Token> tokens = body.field["tokens"].required().token_ids();
  body.inputs().check_tokens(tokens, "tokens");
  return json_response({{"prompt", body.inputs().tokenizer().decode(tokens, false)}});
}

}  // namespace

std::vector<Route> inference_routes() {
  const auto post = [](std::string_view path, HttpResponse (*handle)(const RouteContext&),
                       std::string_view summary, Capability needs = Capability::kGenerate) {
    return Route{"POST", path, AccessLevel::kUser, false, handle, summary, needs};
  };
  return {
      post("/v1/chat/completions", generate<api::read_chat_completion>, "OpenAI Chat Completions"),
      post("/v1/chat/completions/batch", generate<api::read_chat_batch>,
           "A reply to each of several conversations"),
      post("/v1/completions", generate<api::read_completion>, "OpenAI Completions"),
      post("/infill", generate<api::read_infill>, "Fill-in-the-middle, as llama.cpp serves it"),
      post("/v1/messages", generate<api::read_messages, api::Protocol::kAnthropic>, "Anthropic Messages"),
      post("/v1/messages/count_tokens", count_message_tokens, "The length of a Messages request's prompt",
           Capability::kRender),
      post("/v1/responses", create_response, "OpenAI Responses"),
      post("/v1/responses/input_tokens", count_response_tokens, "The length of a Responses request's prompt",
           Capability::kRender),
      {"POST", "/v1/responses/{id}/cancel", AccessLevel::kUser, false, cancel_response,
       "Cancel a background response", Capability::kGenerate, Scope::kServer},
      // An id may hold slashes, so the longer path comes first.
      {"GET", "/v1/responses/{id}/input_items", AccessLevel::kUser, false, list_input_items,
       "The items that a stored response was made from", Capability::kGenerate, Scope::kServer},
      {"GET", "/v1/responses/{id}", AccessLevel::kUser, false, get_response,
       "A stored response, or with ?stream=true its events", Capability::kGenerate, Scope::kServer},
      {"DELETE", "/v1/responses/{id}", AccessLevel::kUser, false, delete_response, "Delete a stored response",
       Capability::kGenerate, Scope::kServer},
      post("/invocations", invoke, "Whichever request the model takes, as SageMaker sends it",
           Capability::kGenerateOrPool),
      post("/inference/v1/generate", generate<api::read_generate>, "Token ids in, token ids out"),
      post("/tokenize", tokenize, "The token ids of `prompt` or `messages`", Capability::kNone),
      post("/detokenize", detokenize, "The text of `tokens`", Capability::kNone),
  };
}

}  // namespace sluice::server
