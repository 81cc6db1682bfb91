#include "server/app.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/log.h"
#include "server/access_log.h"
#include "server/content_encoding.h"
#include "server/model_choice.h"
#include "sluice/error.h"

namespace sluice::server {
namespace {

// More than a small machine has cores, so that a quick request need not wait behind a long prompt.
constexpr int kWorkerThreads = 4;
// A large body can take seconds and many times its size in memory, so those have a few threads of their own.
constexpr size_t kLargeBodyBytes = size_t{1} << 20;
constexpr int kLargeBodyThreads = 2;

// The producer goes first, since it uses the model.
struct LeasedProducer {
  Lease lease;
  std::shared_ptr<Producer> producer;
};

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

Models& App::open(ModelsSpec spec) {
  models_ = std::make_unique<Models>(options_, pool_, std::move(spec));
  // Some of them will be waiting for a download.
  const auto downloads = [](const std::unique_ptr<Serving>& model) {
    const ModelCard card = model->card();
    return card.takes_images || card.tasks.empty() || model->options().adapter_routes;
  };
  if (std::ranges::any_of(models_->all(), downloads)) pool_.grow(3 * kWorkerThreads);
  ready_ = true;
  return *models_;
}

bool App::stop_workers() {
  const bool is_idle = !models_ || models_->pool().stop();
  sleep_thread_.stop();
  large_body_pool_.stop();
  pool_.stop();
  return is_idle;
}

HttpResponse App::failure_response(const HttpRequest& request, api::Failure failure) const {
  const api::Protocol protocol =
      route_path(request).starts_with("/v1/messages") ? api::Protocol::kAnthropic : api::Protocol::kOpenAi;
  request.record->set_reason(failure.message);
  const int status = failure.status;
  if (status == 429) failure.code = "rate_limit_exceeded";
  HttpResponse response{status, api::to_json(api::error_body(protocol, failure))};
  if (status == 429 || status == 503) response.headers.emplace_back("Retry-After", "1");
  if (status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

HttpResponse App::failure_response(const HttpRequest& request, const std::exception& error) const {
  if (dynamic_cast<const Unavailable*>(&error) != nullptr)
    return failure_response(request, api::Failure{503, error.what()});
  const api::Failure failure = api::to_failure(error);
  if (failure.status >= 500) log::error(fmt::format("{} failed: {}", route_path(request), error.what()));
  return failure_response(request, failure);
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
  if (!serves(*models_, *match.route)) return unserved(models_->front(), *match.route);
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
  HttpResponse response = failure_response(request, *failure);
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
  const Route& route = *find_route(request->method, route_path(*request)).route;
  // To choose among several models, the body has to be parsed.
  if (route.runs_inline && (route.scope != Scope::kModel || models_->all().size() == 1))
    return dispatch(request, respond);
  post(request, route, request->body.size() > kLargeBodyBytes, std::move(respond));
}

WorkerPool& App::workers_for(const Route& route, bool is_large) {
  return route.scope == Scope::kSleep ? sleep_thread_ : is_large ? large_body_pool_ : pool_;
}

void App::post(const std::weak_ptr<HttpRequest>& waiting, const Route& route, bool is_large,
               Respond respond) {
  workers_for(route, is_large).post([this, waiting, &route, is_large, respond = std::move(respond)] {
    const std::shared_ptr<HttpRequest> request = waiting.lock();
    if (!request) return;
    const auto encoding = parse_content_encoding(request->header("content-encoding"));
    if (encoding != ContentEncoding::kIdentity && !request->body.empty()) {
      const size_t limit =
          is_large ? options_.max_body_bytes : std::min(options_.max_body_bytes, kLargeBodyBytes);
      std::optional<std::string> plain;
      try {
        plain = decompress(*encoding, request->body, limit);
      } catch (const std::exception& error) {
        return respond(failure_response(*request, error));
      }
      // Only now is it known to be a large body.
      if (!plain && limit < options_.max_body_bytes) return post(waiting, route, true, respond);
      if (!plain) {
        return respond(refuse(
            *request, 413,
            fmt::format("the body, decompressed, passes the limit (--max-body-bytes) of {} bytes", limit)));
      }
      request->body = std::move(*plain);
    }
    dispatch(request, respond);
  });
}

// A request that waits for its model holds no thread.
void App::dispatch(const std::shared_ptr<HttpRequest>& request, const Respond& respond) {
  const Route& route = *find_route(request->method, route_path(*request)).route;
  Serving* model = nullptr;
  Lease lease;
  try {
    model = &choose_model(*models_, route, *request);
    if (route.scope == Scope::kModel && serves(*model, route)) {
      request->record->set_model(model->name());
      WorkerPool& workers = workers_for(route, request->body.size() > kLargeBodyBytes);
      const auto ready = [this, &workers, model, respond, waiting = std::weak_ptr(request)](
                             const Lease& granted, const std::string& failure) {
        workers.post([this, model, respond, waiting, granted, failure] {
          if (const std::shared_ptr<HttpRequest> waited = waiting.lock())
            respond(granted ? run(*model, *waited, granted) : refuse(*waited, 503, failure));
        });
      };
      lease = models_->pool().acquire(*model, {request, ready});
      if (!lease) return;
    }
  } catch (const std::exception& error) {
    return respond(failure_response(*request, error));
  }
  respond(run(*model, *request, lease));
}

HttpResponse App::run(Serving& model, HttpRequest& request, const Lease& lease) {
  const Match match = find_route(request.method, route_path(request));
  const Route& route = *match.route;
  if (!serves(model, route) || (route.scope == Scope::kModel && !lease))
    return failure_response(request, unserved(model, route));
  try {
    HttpResponse response = route.handle({model, access_, route, request, match.id, *models_, lease});
    if (response.producer) {
      const auto leased =
          std::make_shared<LeasedProducer>(LeasedProducer{lease, std::move(response.producer)});
      response.producer = std::shared_ptr<Producer>(leased, leased->producer.get());
    }
    return response;
  } catch (const std::exception& error) {
    return failure_response(request, error);
  }
}

HttpResponse App::refuse(const HttpRequest& request, int status, std::string message) {
  return failure_response(request, api::Failure{status, std::move(message)});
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
        models_->http_metrics().observe(request, route != nullptr ? route->path : "none", response);
    // Only for a client that has been let in, since the metrics may need a key.
    const std::string_view format = request.header("endpoint-load-metrics-format");
    if (!format.empty() && response.status == 200 && route != nullptr &&
        route->access_level == AccessLevel::kUser) {
      const Serving* named = models_->find(request.record->facts().model);
      const Serving& model = named != nullptr ? *named : models_->front();
      if (std::string report = orca_report(format, model.stats()); !report.empty())
        response.headers.emplace_back("endpoint-load-metrics", std::move(report));
    }
  }
}

void App::end(const HttpRequest& request, int status) {
  if (options_.access_log && std::ranges::count(options_.unlogged_paths, route_path(request)) == 0)
    log_access(request, status);
}

}  // namespace sluice::server
