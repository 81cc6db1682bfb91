#include "server/app.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/log.h"
#include "server/content_encoding.h"
#include "server/routes.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

// More than a small machine has cores, so that a quick request need not wait behind a long prompt.
constexpr int kWorkerThreads = 4;
// A large body can take seconds and many times its size in memory, so those have a few threads of their own.
constexpr size_t kLargeBodyBytes = size_t{1} << 20;
constexpr int kLargeBodyThreads = 2;

HttpResponse failure_response(std::string_view path, const api::Failure& failure) {
  const api::Protocol protocol =
      path.starts_with("/v1/messages") ? api::Protocol::kAnthropic : api::Protocol::kOpenAi;
  api::Failure shown = failure;
  if (shown.status == 429) shown.code = "rate_limit_exceeded";
  HttpResponse response{shown.status, api::to_json(api::error_body(protocol, shown))};
  if (shown.status == 429 || shown.status == 503) response.headers.emplace_back("Retry-After", "1");
  if (shown.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

std::string allowed_methods(std::string_view path) {
  std::vector<std::string_view> methods = {"GET", "HEAD", "POST", "DELETE"};
  std::erase_if(methods, [&](std::string_view method) { return find_route(method, path).route == nullptr; });
  return fmt::format("{}", fmt::join(methods, ", "));
}

}  // namespace

App::App(Options options)
    : options_(std::move(options)),
      access_(options_.access),
      pool_(kWorkerThreads),
      large_body_pool_(kLargeBodyThreads) {}

Serving& App::open(const LoadModel& load) {
  serving_ = std::make_unique<Serving>(options_, pool_, load);
  // Some of them will be waiting for a download.
  if (serving_->async_llm().inputs().images() != nullptr || options_.adapter_routes)
    pool_.grow(3 * kWorkerThreads);
  ready_ = true;
  return *serving_;
}

// A proxy may or may not have taken the root path off.
std::string_view App::route_path(const HttpRequest& request) const {
  std::string_view path = request.path;
  const std::string& root = options_.root_path;
  if (path == root) return "/";
  if (path.starts_with(root) && path.substr(root.size()).starts_with('/')) path.remove_prefix(root.size());
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  return path;
}

std::optional<api::Failure> App::refusal(const HttpRequest& request) const {
  const Match match = find_route(request.method, route_path(request));
  if (match.route == nullptr) {
    return api::Failure{match.other_method ? 405 : 404,
                        fmt::format("there is no route {} {}", request.method, api::excerpt(request.path))};
  }
  const AccessLevel access_level = match.route->access_level;
  if (access_level == AccessLevel::kDocs && !options_.docs)
    return api::Failure{404, "the documentation routes are off"};
  if (access_level == AccessLevel::kControl && !options_.control_routes) {
    return api::Failure{404, "control routes are off; see --enable-control-routes"};
  }
  if (access_level == AccessLevel::kUser || access_level == AccessLevel::kControl ||
      (access_level == AccessLevel::kMonitor && options_.metrics_need_key)) {
    if (auto failure = access_.refusal(request)) return failure;
  }
  if (!ready_) return api::Failure{503, "the model is still loading"};
  if (!serves(*serving_, *match.route)) return unserved(*serving_, *match.route);
  if (draining_ && access_level != AccessLevel::kMonitor)
    return api::Failure{503, "the server is shutting down"};
  if (const std::string_view coding = request.header("content-encoding"); !parse_content_encoding(coding)) {
    return api::Failure{
        415, fmt::format("the Content-Encoding {} is not supported; use gzip or zstd", api::excerpt(coding))};
  }
  return std::nullopt;
}

std::optional<HttpResponse> App::screen(const HttpRequest& request) {
  if (Access::is_preflight(request)) {
    if (access_.allows_origin(request)) return HttpResponse{};
    return refuse(request, 403, "this origin is not in --allowed-origins");
  }
  const std::optional<api::Failure> failure = refusal(request);
  if (!failure) return std::nullopt;
  HttpResponse response = failure_response(route_path(request), *failure);
  // A browser still gets the page, which says that the model is loading and waits for it.
  if (response.status == 503 && route_path(request) == "/" &&
      request.header("accept").starts_with("text/html")) {
    response = chat_page();
    response.status = 503;
  }
  if (response.status == 405) response.headers.emplace_back("Allow", allowed_methods(route_path(request)));
  return response;
}

void App::handle(const std::shared_ptr<HttpRequest>& request, std::function<void(HttpResponse)> respond) {
  const Match match = find_route(request->method, route_path(*request));
  if (match.route->runs_inline) return respond(run(*match.route, *request, match.id));
  post(request, request->body.size() > kLargeBodyBytes, std::move(respond));
}

void App::post(const std::weak_ptr<HttpRequest>& waiting, bool is_large,
               std::function<void(HttpResponse)> respond) {
  (is_large ? large_body_pool_ : pool_).post([this, waiting, is_large, respond = std::move(respond)] {
    const std::shared_ptr<HttpRequest> request = waiting.lock();
    if (!request) return;
    const Match match = find_route(request->method, route_path(*request));
    const auto encoding = parse_content_encoding(request->header("content-encoding"));
    if (encoding != ContentEncoding::kIdentity && !request->body.empty()) {
      const size_t limit =
          is_large ? options_.max_body_bytes : std::min(options_.max_body_bytes, kLargeBodyBytes);
      std::optional<std::string> plain;
      try {
        plain = decompress(*encoding, request->body, limit);
      } catch (const std::exception& error) {
        return respond(failure_response(match.route->path, api::to_failure(error)));
      }
      // Only now is it known to be a large body.
      if (!plain && limit < options_.max_body_bytes) return post(waiting, true, respond);
      if (!plain) {
        return respond(refuse(
            *request, 413,
            fmt::format("the body, decompressed, passes the limit (--max-body-bytes) of {} bytes", limit)));
      }
      request->body = std::move(*plain);
    }
    respond(run(*match.route, *request, match.id));
  });
}

HttpResponse App::run(const Route& route, HttpRequest& request, std::string_view id) {
  if (!serves(*serving_, route)) return failure_response(route.path, unserved(*serving_, route));
  try {
    return route.handle({*serving_, access_, route, request, id});
  } catch (const Unavailable& error) {
    return failure_response(route.path, {503, error.what()});
  } catch (const std::exception& error) {
    const api::Failure failure = api::to_failure(error);
    if (failure.status >= 500) log::error(fmt::format("{} failed: {}", route.path, error.what()));
    return failure_response(route.path, failure);
  }
}

HttpResponse App::refuse(const HttpRequest& request, int status, std::string message) {
  return failure_response(route_path(request), {status, std::move(message)});
}

void App::finish(const HttpRequest& request, HttpResponse& response) {
  access_.add_cors_headers(request, response.headers);
  const std::string_view id = request.header("x-request-id");
  if (!id.empty() || options_.request_id_headers) {
    response.headers.emplace_back("X-Request-Id", id.empty() ? api::random_id() : std::string(id));
  }
  if (ready_) {
    const Route* route = find_route(request.method, route_path(request)).route;
    response.on_end =
        serving_->metrics().http().observe(request, route != nullptr ? route->path : "none", response);
    // Only for a client that has been let in, since the metrics may need a key.
    const std::string_view format = request.header("endpoint-load-metrics-format");
    if (!format.empty() && response.status == 200 && route != nullptr &&
        route->access_level == AccessLevel::kUser) {
      if (std::string report = orca_report(format, serving_->async_llm().engine().stats()); !report.empty())
        response.headers.emplace_back("endpoint-load-metrics", std::move(report));
    }
  }
  if (options_.access_log &&
      std::ranges::find(options_.unlogged_paths, route_path(request)) == options_.unlogged_paths.end()) {
    log::info(fmt::format("{} {} {} {}", request.peer, request.method, request.path.substr(0, 200),
                          response.status));
  }
}

}  // namespace sluice::server
