// The state behind /v1/responses: responses that are stored, and those that run in the background.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "api/responses.h"
#include "base/worker_pool.h"
#include "server/http.h"
#include "service/held_bytes.h"
#include "service/response_store.h"
#include "service/service.h"

namespace sluice::server {

// Its methods touch the disk, so they belong on the pool. They throw RequestError.
class StoredResponses {
 public:
  StoredResponses(service::StoreOptions options, WorkerPool& pool)
      : store_(std::move(options)), pool_(pool) {}

  HttpResponse start(service::Service& service, api::ResponseCall call, bool streams, service::Origin origin);

  std::optional<api::StoredResponse> find(std::string_view id);
  api::StoredResponse get(std::string_view id);
  // The events of a running background response, from the one numbered `first`.
  HttpResponse follow(std::string_view id, size_t first);
  // Returns the response.
  std::string cancel(std::string_view id);
  void erase(std::string_view id);

 private:
  class Foreground;
  class Background;
  class Follower;

  std::shared_ptr<Background> running(std::string_view id);
  // A full disk must not cost the client its reply, so a failure is only logged.
  void keep(const std::string& id, const service::ResponseStore::Entry& entry);

  service::ResponseStore store_;
  WorkerPool& pool_;
  // A request of a few bytes that names an earlier response holds all of that one's input.
  service::HeldBytes held_{"input for stored responses", size_t{2} << 30};
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Background>, std::less<>> running_;
};

}  // namespace sluice::server
