// The routes that turn a request into one for /inference/v1/generate.
#include <fmt/format.h>

#include "api/chat_completions.h"
#include "api/completions.h"
#include "api/features.h"
#include "api/generate.h"
#include "api/hosted_tools.h"
#include "api/messages.h"
#include "api/parameters.h"
#include "api/parse_context.h"
#include "server/body.h"

namespace sluice::server {
namespace {

namespace json = api::json;
using api::Field;
using Reader = api::Call (*)(const Field&, const api::Context&);

// The characters of its text that each of `kept` stands for. Null unless the text alone gives the tokens,
// which escaped control tokens keep it from doing.
json::value token_offsets(const llm::InputProcessor& inputs, const Input& input, size_t kept,
                          bool keeps_start) {
  const llm::Prompt whole = inputs.render(input);
  const auto* text = std::get_if<TextInput>(&input);
  const bool adds_special = text != nullptr && text->add_special_tokens;
  const text::Tokenizer& tokenizer = inputs.tokenizer();
  if (whole.text.size() > text::kMaxChunkBytes || tokenizer.encode(whole.text, adds_special) != whole.tokens)
    return nullptr;
  std::vector<std::pair<int, int>> offsets = tokenizer.offsets(whole.text, adds_special);
  const size_t added = adds_special ? tokenizer.post_processor_tokens().prefix.size() : 0;
  const auto cut = offsets.begin() + static_cast<ptrdiff_t>(keeps_start ? kept : std::min(added, kept));
  offsets.erase(cut, cut + static_cast<ptrdiff_t>(offsets.size() - kept));
  json::array ranges;
  for (const auto& [start, end] : offsets) ranges.push_back(json::array{start, end});
  return ranges;
}

json::value features(const Conversation& conversation, const llm::Prompt& prompt, const Field& body) {
  std::vector<api::PlacedImage> images;
  for (size_t index = 0; index < prompt.processed_images.size(); ++index) {
    const Image& image = conversation.images[prompt.images[index]];
    const llm::ProcessedImage& processed = *prompt.processed_images[index];
    const std::vector<uint8_t> key(processed.key.begin(), processed.key.end());
    // The client may send that uuid alone, to whichever server generates.
    images.push_back({image, image.uuid.empty() ? fmt::format("{:02x}", fmt::join(key, "")) : image.uuid,
                      prompt.media.inputs_embeds[index].position, processed.grid.rows,
                      processed.grid.columns});
  }
  return api::features_of(images, conversation.mm_processor_kwargs, body);
}

json::array generate_requests(const Body& body, const GenerateRequest& generation) {
  GenerateRequest salted = generation;
  salted.cache_salt = body.cache_salt();
  json::array requests;
  for (const Input& input : generation.inputs) {
    const llm::Prompt prompt = body.inputs().render_to_fit(input, salted);
    const SamplingParams sampling = body.inputs().resolve(generation.sampling, prompt.tokens.size());
    json::object request =
        api::generate_request(generation, sampling, prompt.tokens, body.context, body.streams());
    request["request_id"] = api::reply_id(body.field, body.context);
    const Field options = body.field["stream_options"];
    if (!options.object_text().empty()) request["stream_options"] = options.value();
    request["token_offsets"] =
        body.field["return_token_offsets"].boolean().value_or(false)
            ? token_offsets(body.inputs(), input, prompt.tokens.size(), generation.truncation.keep_start)
            : nullptr;
    const auto* chat = std::get_if<Conversation>(&input);
    request["features"] = chat != nullptr ? features(*chat, prompt, body.field) : nullptr;
    // Only this server's own loop can run a hosted tool.
    if (chat != nullptr && !api::offers_hosted_tools(generation)) {
      request["parse_context"] = api::parse_context(*chat, body.field);
      request["reasoning_ended"] = !prompt.starts_in_reasoning && !prompt.may_open_reasoning;
    }
    requests.push_back(std::move(request));
  }
  return requests;
}

template <Reader kRead, bool kAsList = false>
HttpResponse render(const RouteContext& http) {
  const Body body(http);
  json::array requests = generate_requests(body, kRead(body.field, body.context).request);
  return {200, kAsList ? api::to_json(std::move(requests)) : api::to_json(requests.front())};
}

HttpResponse render_response(const RouteContext& http) {
  const Body body(http);
  return {200, api::to_json(generate_requests(body, body.read_response().call.request).front())};
}

}  // namespace

std::vector<Route> render_routes() {
  const auto post = [](std::string_view path, HttpResponse (*handle)(const RouteContext&),
                       std::string_view summary) {
    return Route{"POST", path, AccessLevel::kUser, false, handle, summary, Capability::kRender};
  };
  return {
      post("/v1/chat/completions/render", render<api::read_chat_completion>,
           "A chat request as a generate request"),
      post("/v1/completions/render", render<api::read_completion, true>,
           "A completion request as generate requests"),
      post("/v1/messages/render", render<api::read_messages>, "A Messages request as a generate request"),
      post("/v1/responses/render", render_response, "A Responses request as a generate request"),
  };
}

}  // namespace sluice::server
