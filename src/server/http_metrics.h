// The `http_*` and `process_*` metrics, which vLLM has from its web framework and its Prometheus client.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "engine/stats.h"
#include "server/http.h"

namespace sluice::server {

// Any thread may call any method.
class HttpMetrics {
 public:
  HttpMetrics();
  ~HttpMetrics();

  // `handler` is the route's path as the table has it. The request is counted at once, and its duration ends
  // when the result is released.
  std::shared_ptr<void> observe(const HttpRequest& request, std::string_view handler,
                                const HttpResponse& response);
  // In Prometheus' text format.
  std::string scrape() const;

 private:
  struct Families;
  std::shared_ptr<Families> families_;
};

// The value of an ORCA `endpoint-load-metrics` header. Empty unless `format` is TEXT or JSON.
std::string orca_report(std::string_view format, const engine::Stats& stats);

}  // namespace sluice::server
