#include "server/body.h"

#include <fmt/format.h>

#include <algorithm>

#include "api/parameters.h"
#include "service/tools/servers.h"
#include "sluice/error.h"

namespace sluice::server {

Body::Body(const Exchange& exchange)
    : Body(exchange, api::parse_object(std::exchange(exchange.request.body, {}), "the body")) {}

Body::Body(const Exchange& exchange, api::json::object fields)
    : exchange_(exchange), value_(std::move(fields)), field(value_) {
  const Options& options = exchange.serving.options;
  const std::string_view model = field["model"].text();
  const std::vector<std::string> names = served_names(exchange.serving);
  const auto named = std::ranges::find(names, model);
  if (!model.empty() && !options.any_model_name && named == names.end()) {
    throw RequestError("model",
                       fmt::format("The model {} does not exist. This server has: {}", api::excerpt(model),
                                   fmt::join(names, ", ")),
                       ErrorKind::kNotFound);
  }
  if (named != names.end() && named - names.begin() >= std::ssize(options.model_names)) adapter = model;
  context = {std::string(model.empty() ? names.front() : model.substr(0, 1024)),
             std::string(exchange.request.header("x-request-id")), options.force_usage,
             options.tokens_as_ids};
  context.takes_images = service().options().images != nullptr;
  if (const auto& servers = service().options().tools) context.hosted_tools = servers->tools();
}

std::string Body::cache_salt() const { return cache_salt(api::read_cache_salt(field)); }

std::string Body::cache_salt(std::string_view given) const {
  return exchange_.serving.access.cache_salt(exchange_.request).append(given);
}

service::Origin Body::admit() const {
  if (exchange_.serving.refusing) throw Unavailable("the server is paused");
  constexpr size_t kLongestTracedHeader = 512;
  const auto header = [&](std::string_view name) {
    return std::string(exchange_.request.header(name).substr(0, kLongestTracedHeader));
  };
  return {std::string(exchange_.route.path), service().options().record.empty() ? "" : api::to_json(value_),
          header("x-request-id"), header("traceparent"), header("tracestate")};
}

}  // namespace sluice::server
