// The routes that give vectors, classes and scores.
#include "api/pooling.h"
#include "llm/pooling/pooler.h"
#include "server/body.h"
#include "server/outbox.h"
#include "server/reply_producer.h"

namespace sluice::server {
namespace {

template <api::PoolingCall (*kRead)(const api::Field&, const api::PoolingContext&)>
HttpResponse pool(const RouteContext& http) {
  const Body body(http);
  const llm::Pooler& pooler = http.serving.async_llm().pooler();
  api::PoolingCall call = kRead(body.field, {body.context, pooler.usual_task(), pooler.labels()});
  call.pooling.cache_salt = body.cache_salt();
  body.admit();
  const auto outbox = std::make_shared<Outbox>();
  auto done = [outbox, &workers = http.serving.pool(), write = std::move(call.write)](
                  PoolingOutput result, std::string error) mutable {
    if (!error.empty()) {
      outbox->end(api::to_json(api::error_body(api::Protocol::kOpenAi, {500, std::move(error)})), 500);
      return;
    }
    workers.post(
        [outbox, write = std::move(write), result = std::move(result)] { outbox->end(write(result)); });
  };
  return respond_with(Outbox::producer(outbox, pooler.start(call.pooling, std::move(done))), false);
}

}  // namespace

std::vector<Route> pooling_routes() {
  const auto post = [](std::string_view path, HttpResponse (*handle)(const RouteContext&), Capability needs,
                       std::string_view summary) {
    return Route{"POST", path, AccessLevel::kUser, false, handle, summary, needs};
  };
  using enum Capability;
  return {
      post("/v1/embeddings", pool<api::read_embeddings>, kEmbed, "OpenAI Embeddings"),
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
