#include "server/local_client.h"

#include <condition_variable>
#include <future>

namespace sluice::server {
namespace {

class Bell {
 public:
  void ring() {
    const std::lock_guard lock(mutex_);
    rung_ = true;
    changed_.notify_one();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return std::exchange(rung_, false); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool rung_ = false;
};

}  // namespace

HttpResponse post_locally(App& app, std::string path, std::string body) {
  const auto request = std::make_shared<HttpRequest>(
      HttpRequest{.method = "POST", .path = std::move(path), .body = std::move(body)});
  const auto answer = std::make_shared<std::promise<HttpResponse>>();
  app.handle(request, [answer](HttpResponse response) { answer->set_value(std::move(response)); });
  HttpResponse response = answer->get_future().get();
  if (const std::shared_ptr<Producer> producer = std::exchange(response.producer, nullptr)) {
    const auto bell = std::make_shared<Bell>();
    producer->watch([bell] { bell->ring(); });
    while (!producer->pull(response.body)) bell->wait();
    response.status = producer->status();
  }
  return response;
}

}  // namespace sluice::server
