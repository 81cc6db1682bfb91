// The routes that end open requests from outside their connections.
#include "api/field.h"
#include "server/model_choice.h"

namespace sluice::server {
namespace {

namespace json = api::json;
using RequestIds = std::optional<std::set<std::string>>;

constexpr size_t kMaxIds = 65536;

RequestIds read_ids(const api::Field& field) {
  // A router may count on vLLM's prefix, which the ids of generate requests do not have here.
  constexpr std::string_view kPrefix = "generate-tokens-";
  std::set<std::string> ids;
  for (const api::Field& item : field.is_string() ? std::vector{field} : field.items(kMaxIds)) {
    const std::string_view id = item.required().text();
    ids.emplace(id);
    if (id.starts_with(kPrefix)) ids.emplace(id.substr(kPrefix.size()));
  }
  return ids;
}

int abort_each(const RouteContext& http, const RequestIds& ids) {
  int count = 0;
  for (Serving* model : controlled_models(http)) {
    const Lease held = http.models.pool().lease_if_loaded(*model);
    if (held && model->async_llm().generates()) count += model->async_llm().generator().abort(ids);
  }
  return count;
}

// Ending everyone's requests is for the operator alone.
template <bool kIsControl>
HttpResponse abort_requests(const RouteContext& http) {
  const json::value body = api::parse_object(http.request.body, "the body");
  const api::Field listed = api::Field(body)["request_ids"];
  RequestIds ids = read_ids(kIsControl ? listed : listed.required());
  if (kIsControl && ids->empty()) ids.reset();
  return json_response({{"status", "aborted"}, {"aborted", abort_each(http, ids)}});
}

}  // namespace

std::vector<Route> abort_routes() {
  return without_model({
      {"POST", "/inference/v1/abort_requests", AccessLevel::kUser, false, abort_requests<false>,
       "End the open requests that have these ids"},
      {"POST", "/abort_requests", AccessLevel::kControl, false, abort_requests<true>,
       "The same, or with no ids end all of them"},
  });
}

}  // namespace sluice::server
