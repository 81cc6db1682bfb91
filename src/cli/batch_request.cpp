#include "cli/batch_request.h"

#include <fmt/core.h>

#include "api/chat_completions.h"
#include "api/completions.h"
#include "api/ignored_fields.h"
#include "api/messages.h"
#include "api/parameters.h"
#include "api/pooling.h"
#include "base/log.h"
#include "server/routes.h"

namespace sluice::cli {
namespace {

BatchResponse failed(std::string_view url, const api::Failure& failure) {
  const api::Protocol protocol = url == "/v1/messages" ? api::Protocol::kAnthropic : api::Protocol::kOpenAi;
  return {failure.status, api::to_json(api::error_body(protocol, failure))};
}

BatchResponse written(std::string_view url, const api::Writer& writer) {
  return writer.failure() ? failed(url, *writer.failure()) : BatchResponse{200, writer.whole()};
}

}  // namespace

std::string_view BatchRunner::read_url(const api::Field& url) {
  return url.required().one_of({"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages",
                                "/v1/embeddings", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank",
                                "/v2/rerank"});
}

std::unique_ptr<api::Writer> BatchRunner::generate(std::string_view url, const api::Field& body,
                                                   api::Call call, const std::string& adapter) {
  call.request.adapter = adapter;
  std::unique_ptr<RequestStream> stream;
  {
    rendering_.acquire();
    const std::shared_ptr<void> turn(nullptr, [this](void* /*null*/) { rendering_.release(); });
    stream = serving_.submit(call.request, false, {serving_.recorded(url, body)});
  }
  call.writer->start(stream->take_prompts(), call.request.n);
  while (!call.writer->finished()) {
    for (RequestOutput& output : stream->next()) call.writer->add(std::move(output));
  }
  return std::move(call.writer);
}

BatchResponse BatchRunner::respond(std::string_view url, const api::Field& body,
                                   const server::SelectedModel& model) {
  server::StoredResponses& stored = serving_.responses();
  api::ResponseCall read =
      api::read_response(body, model.context, [&](std::string_view id) { return stored.find(id); });
  read.call.request.cache_salt = api::read_cache_salt(body);
  const std::unique_ptr<api::Writer> writer = generate(url, body, std::move(read.call), model.adapter);
  if (read.store) stored.keep(read.id, {writer->whole(), std::move(read.input)});
  return written(url, *writer);
}

BatchResponse BatchRunner::pool(std::string_view url, const api::Field& body, const api::Context& context) {
  const auto read = url == "/v1/embeddings"    ? api::read_embeddings
                    : url == "/classify"       ? api::read_classify
                    : url.ends_with("/rerank") ? api::read_rerank
                                               : api::read_score;
  const llm::Pooler& pooler = serving_.async_llm().pooler();
  const api::PoolingCall call = read(body, {context, pooler.usual_task(), pooler.labels()});
  try {
    return {200, call.write(serving_.llm().pool(call.pooling))};
  } catch (const RequestError&) {
    throw;
  } catch (const std::runtime_error& error) {
    return failed(url, {500, error.what()});
  }
}

BatchResponse BatchRunner::dispatch(std::string_view url, const api::Field& body) {
  const server::Route& route = *server::find_route("POST", url).route;
  if (!server::serves(serving_, route)) return failed(url, server::unserved(serving_, route));
  const server::SelectedModel model = serving_.select_model(body);
  if (route.needs != server::Capability::kGenerate) return pool(url, body, model.context);
  if (url == "/v1/responses") return respond(url, body, model);
  const auto read = url == "/v1/messages"      ? api::read_messages
                    : url == "/v1/completions" ? api::read_completion
                                               : api::read_chat_completion;
  return written(url, *generate(url, body, read(body, model.context), model.adapter));
}

BatchResponse BatchRunner::run(std::string_view url, const api::Field& body) {
  try {
    api::FieldReads reads;
    BatchResponse response = dispatch(url, api::Field(body.value(), reads));
    if (response.status == 200) api::log_ignored_fields(url, body.value(), reads);
    return response;
  } catch (const std::exception& error) {
    const api::Failure failure = api::to_failure(error);
    if (failure.status >= 500) log::error(fmt::format("{} failed: {}", url, error.what()));
    return failed(url, failure);
  }
}

}  // namespace sluice::cli
