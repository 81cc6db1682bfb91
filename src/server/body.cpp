#include "server/body.h"

#include "api/parameters.h"

namespace sluice::server {

Body::Body(const RouteContext& http)
    : Body(http, api::parse_object(std::exchange(http.request.body, {}), "the body")) {}

Body::Body(const RouteContext& http, api::json::object fields)
    : http_(http), value_(std::move(fields)), field(value_, reads_) {
  SelectedModel selected = http.serving.select_model(field);
  context = std::move(selected.context);
  context.request_id = http.request.header("x-request-id");
  adapter = std::move(selected.adapter);
}

std::string Body::cache_salt() const { return cache_salt(api::read_cache_salt(field)); }

std::string Body::cache_salt(std::string_view given) const {
  return http_.access.cache_salt(http_.request).append(given);
}

Origin Body::admit() const {
  if (http_.serving.refusing) throw Unavailable("the server is paused");
  api::log_ignored_fields(http_.route.path, value_, reads_);
  constexpr size_t kMaxTracedHeaderBytes = 512;
  const auto header = [&](std::string_view name) {
    return std::string(http_.request.header(name).substr(0, kMaxTracedHeaderBytes));
  };
  return {http_.serving.recorded(http_.route.path, field),
          {header("x-request-id"), header("traceparent"), header("tracestate")}};
}

}  // namespace sluice::server
