// The state behind /v1/responses: responses that are stored, and those that run in the background.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "api/responses.h"
#include "base/worker_pool.h"
#include "llm/memory_quota.h"
#include "server/http.h"
#include "server/response_store.h"

namespace sluice::server {

class Serving;
struct Origin;

// Its methods touch the disk, so they belong on the pool. They throw RequestError.
class StoredResponses {
 public:
  StoredResponses(StoreOptions options, WorkerPool& pool) : store_(std::move(options)), pool_(pool) {}

  std::string summary() const { return store_.summary(); }
  // With the store off, sets a request's `store` to false, which its reply then shows.
  void limit_request(api::json::object& body) const;
  HttpResponse start(Serving& serving, api::ResponseCall call, bool streams, Origin origin);

  std::optional<api::StoredResponse> find(std::string_view id);
  api::StoredResponse get(std::string_view id);
  // The events of a running background response, from the one numbered `first`.
  HttpResponse follow(std::string_view id, size_t first);
  // Returns the response.
  std::string cancel(std::string_view id);
  void erase(std::string_view id);
  // Stores a finished response. A full disk must not cost the client its reply, so a failure is only logged.
  void keep(const std::string& id, const ResponseStore::Entry& entry);

 private:
  class Foreground;
  class Background;
  class Follower;

  std::shared_ptr<Background> running(std::string_view id);

  ResponseStore store_;
  WorkerPool& pool_;
  // A request of a few bytes that names an earlier response holds all of that one's input.
  llm::MemoryQuota held_{"input for stored responses", size_t{2} << 30};
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Background>, std::less<>> running_;
};

}  // namespace sluice::server
