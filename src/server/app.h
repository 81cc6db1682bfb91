// The server's one Handler: finds the route, checks access, and turns every failure into a response.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "base/worker_pool.h"
#include "server/access.h"
#include "server/http.h"
#include "server/models.h"

namespace sluice::server {

struct Route;

class App final : public Handler {
 public:
  explicit App(Options options);
  ~App() override { stop_workers(); }

  // Until `open`, and from `drain` on, routes that need the model answer 503.
  Models& open(ModelsSpec spec);
  void set_api_keys(const std::vector<std::string>& keys) { access_.set_keys(keys); }
  void drain() { draining_ = true; }
  // Call between stopping the HttpServer and destroying it. False if a model is still being loaded, which the
  // destructor would wait for.
  bool stop_workers();

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  void handle(const std::shared_ptr<HttpRequest>& request,
              std::function<void(HttpResponse)> respond) override;
  HttpResponse refuse(const HttpRequest& request, int status, std::string message) override;
  void finish(const HttpRequest& request, HttpResponse& response) override;
  void end(const HttpRequest& request, int status) override;

 private:
  using Respond = std::function<void(HttpResponse)>;

  std::string_view route_path(const HttpRequest& request) const;
  std::optional<api::Failure> refusal(const HttpRequest& request) const;
  HttpResponse failure_response(const HttpRequest& request, api::Failure failure) const;
  HttpResponse failure_response(const HttpRequest& request, const std::exception& error) const;
  WorkerPool& workers_for(const Route& route, bool is_large);
  void post(const std::weak_ptr<HttpRequest>& waiting, const Route& route, bool is_large, Respond respond);
  void dispatch(const std::shared_ptr<HttpRequest>& request, const Respond& respond);
  HttpResponse run(Serving& model, HttpRequest& request, const Lease& lease);

  const Options options_;
  Access access_;
  WorkerPool pool_;
  WorkerPool large_body_pool_;
  WorkerPool sleep_thread_{1};
  std::unique_ptr<Models> models_;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> draining_ = false;
};

}  // namespace sluice::server
