// The server's one Handler: finds the route, checks access, and turns every failure into a response.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "base/worker_pool.h"
#include "server/access.h"
#include "server/http.h"
#include "server/serving.h"

namespace sluice::server {

struct Route;

class App final : public Handler {
 public:
  explicit App(Options options);
  ~App() override { stop_workers(); }

  // Until `open`, and from `drain` on, routes that need the model answer 503.
  Serving& open(const LoadModel& load);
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
  void post(const std::weak_ptr<HttpRequest>& waiting, bool is_large,
            std::function<void(HttpResponse)> respond);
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
