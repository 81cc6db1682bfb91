// The routes that give vectors, classes and scores.
#include <fmt/core.h>

#include "api/pooling.h"
#include "llm/pooling/pooler.h"
#include "server/body.h"
#include "server/outbox.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

void check_lengths(const llm::Pooler& pooler, const PoolingRequest& request, size_t limit) {
  const std::vector<llm::PoolingPrompt> prompts = pooler.prompts_of(request);
  for (size_t index = 0; index < prompts.size(); ++index) {
    if (prompts[index].tokens.size() <= limit) continue;
    const std::string& field = request.inputs[index].field;
    throw RequestError(
        field, fmt::format("{} has {} tokens, which exceeds max_tokens={}, and truncate is NONE", field,
                           prompts[index].tokens.size(), limit));
  }
}

template <api::PoolingCall (*kRead)(const api::Field&, const api::PoolingContext&)>
HttpResponse pool(const RouteContext& http) {
  const Body body(http);
  const llm::Pooler& pooler = http.serving.async_llm().pooler();
  api::PoolingCall call =
      kRead(body.field, {body.context, pooler.default_task(), pooler.labels(), &pooler.prompts(), true});
  call.pooling.cache_salt = body.cache_salt();
  if (call.max_input_tokens) check_lengths(pooler, call.pooling, *call.max_input_tokens);
  body.admit();
  const auto outbox = std::make_shared<Outbox>();
  // The reply may be written after its client has gone, and that reads the model's labels.
  auto done = [outbox, lease = http.lease, record = http.request.record, &workers = http.serving.pool(),
               write = std::move(call.write),
               metadata = std::move(call.metadata)](PoolingOutput result, std::string error) mutable {
    const Lease held = std::move(lease);
    if (!error.empty()) {
      record->set_reason(error);
      outbox->end(api::to_json(api::error_body(api::Protocol::kOpenAi, {500, std::move(error)})), 500);
      return;
    }
    record->set_tokens({.prompt = result.prompt_tokens});
    workers.post(
        [outbox, held, write = std::move(write), metadata = std::move(metadata), result = std::move(result)] {
          if (metadata) outbox->add_header("metadata", metadata(result));
          outbox->end(write(result));
        });
  };
  return {.content_type = call.is_binary ? "application/octet-stream" : kJsonType,
          .producer = Outbox::producer(outbox, pooler.start(call.pooling, std::move(done)))};
}

api::PoolingCall read_invocation(const api::Field& body, const api::PoolingContext& context) {
  if (body["query"]) return api::read_rerank(body, context);
  if (body["text_1"] || body["data_1"] || body["queries"]) return api::read_score(body, context);
  if (body["task"] || context.default_task == PoolingTask::kTokenClassify ||
      context.default_task == PoolingTask::kTokenEmbed)
    return api::read_pooling(body, context);
  return context.default_task == PoolingTask::kEmbed ? api::read_embeddings(body, context)
                                                     : api::read_classify(body, context);
}

}  // namespace

HttpResponse invoke_pooling(const RouteContext& http) { return pool<read_invocation>(http); }

std::vector<Route> pooling_routes() {
  const auto post = [](std::string_view path, HttpResponse (*handle)(const RouteContext&), Capability needs,
                       std::string_view summary) {
    return Route{"POST", path, AccessLevel::kUser, false, handle, summary, needs};
  };
  using enum Capability;
  return {
      post("/v1/embeddings", pool<api::read_embeddings>, kEmbed, "OpenAI Embeddings"),
      post("/v2/embed", pool<api::read_cohere_embed>, kEmbed, "Cohere Embed"),
      post("/pooling", pool<api::read_pooling>, kPool, "The model's numbers, for each input or each token"),
      post("/classify", pool<api::read_classify>, kClassify,
           "The likeliest label, and each one's probability"),
      post("/score", pool<api::read_score>, kScore, "How well each text answers a query"),
      post("/v1/score", pool<api::read_score>, kScore, "The same as /score"),
      post("/rerank", pool<api::read_rerank>, kScore, "Documents in order of their scores"),
      post("/v1/rerank", pool<api::read_rerank>, kScore, "The same as /rerank"),
      post("/v2/rerank", pool<api::read_rerank>, kScore, "The same as /rerank"),
  };
}

}  // namespace sluice::server
