#include "server/access_log.h"

#include <fmt/core.h>

#include "base/log_format.h"

namespace sluice::server {

void log_access(const HttpRequest& request, int status) {
  constexpr size_t kMaxBytes = 200;
  constexpr size_t kMaxReasonBytes = 400;
  const RequestRecord::Facts facts = request.record->facts();
  const std::string path = request.path.substr(0, kMaxBytes);
  const auto duration = std::chrono::steady_clock::now() - request.arrival;
  std::vector<log::Field> fields = {
      {"peer", request.peer, true},
      {"method", request.method, true},
      {"path", path, true},
      {"status", int64_t{status}, true},
      {"duration_ms", int64_t{std::chrono::round<std::chrono::milliseconds>(duration).count()}}};
  if (!facts.model.empty()) fields.push_back({"model", facts.model.substr(0, kMaxBytes)});
  if (facts.tokens) {
    fields.push_back({"prompt_tokens", facts.tokens->prompt});
    fields.push_back({"cached_tokens", facts.tokens->cached});
    fields.push_back({"output_tokens", facts.tokens->output});
  }
  if (const std::string_view id = request.header("x-request-id"); !id.empty())
    fields.push_back({"request_id", std::string(id.substr(0, kMaxBytes))});
  if (!facts.reason.empty()) fields.push_back({"reason", facts.reason.substr(0, kMaxReasonBytes)});
  log::info(fmt::format("{} {} {} {}", request.peer, request.method, path, status), fields);
}

}  // namespace sluice::server
