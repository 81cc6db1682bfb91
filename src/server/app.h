// The server's one Handler: finds the route, checks access, and turns every failure into a response.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "base/worker_pool.h"
#include "server/access.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/stored_responses.h"
#include "service/service.h"

namespace sluice::service {
class Pooler;
class Transcriber;
}  // namespace sluice::service

namespace sluice::server {

struct Options {
  std::vector<std::string> model_names;
  std::string model_root;  // what the operator typed as MODEL
  bool any_model_name = false;
  AccessOptions access;
  bool metrics_need_key = false;
  bool control_routes = false;
  bool adapter_routes = false;
  bool docs = true;
  std::string root_path;
  bool request_id_headers = false;
  bool force_usage = false;
  bool tokens_as_ids = false;
  bool access_log = true;
  std::vector<std::string> unlogged_paths;
  service::StoreOptions store;
};

// Each may be null. A model with a pooler or a transcriber generates no text.
struct Extras {
  std::shared_ptr<service::Pooler> pooler;
  std::shared_ptr<service::Transcriber> transcriber;
};

// What the routes work with, once the model is loaded.
struct Serving {
  Serving(const Options& options, const Access& access, std::unique_ptr<Metrics> metrics,
          std::unique_ptr<service::Service> service, Extras extras, WorkerPool& pool)
      : options(options),
        access(access),
        pool(pool),
        metrics(std::move(metrics)),
        service(std::move(service)),
        extras(std::move(extras)),
        responses(options.store, pool) {}

  const Options& options;
  const Access& access;
  WorkerPool& pool;
  std::unique_ptr<Metrics> metrics;
  std::unique_ptr<service::Service> service;
  Extras extras;
  StoredResponses responses;
  std::atomic<bool> refusing = false;  // paused, in a mode that turns new requests away
};

struct Route;

class App final : public Handler {
 public:
  explicit App(Options options);
  ~App() override { stop_workers(); }

  // Until `open`, and from `drain` on, routes that need the model answer 503. `metrics` is the service's
  // observer.
  Serving& open(std::unique_ptr<Metrics> metrics, std::unique_ptr<service::Service> service,
                Extras extras = {});
  void drain() { draining_ = true; }
  // Call between stopping the HttpServer and destroying it.
  void stop_workers() {
    large_body_pool_.stop();
    pool_.stop();
  }

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  void handle(const std::shared_ptr<HttpRequest>& request,
              std::function<void(HttpResponse)> respond) override;
  HttpResponse refuse(const HttpRequest& request, int status, std::string message) override;
  void finish(const HttpRequest& request, HttpResponse& response) override;

 private:
  std::string_view route_path(const HttpRequest& request) const;
  std::optional<api::Failure> refusal(const HttpRequest& request) const;
  HttpResponse run(const Route& route, HttpRequest& request, std::string_view id);

  const Options options_;
  const Access access_;
  WorkerPool pool_;
  WorkerPool large_body_pool_;
  std::unique_ptr<Serving> serving_;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> draining_ = false;
};

}  // namespace sluice::server
