// The routes that people read in a browser, and the OpenAPI document.
#include <fmt/core.h>

#include <algorithm>

#include "server/openapi.h"
#include "server/routes.h"

namespace sluice::server {
namespace {

constexpr char kChatPage[] =
#include "index.inc"
    ;
constexpr char kDocsPage[] =
#include "docs.inc"
    ;

// Only the page's own script may run, and nothing may be fetched from elsewhere.
template <size_t kSize>
HttpResponse html(const char (&page)[kSize]) {
  constexpr std::string_view kPlaceholder = "NONCE";
  const std::string nonce = api::random_id();
  std::string body(page, kSize - 1);
  body.replace(body.find(kPlaceholder, body.find("<script nonce=")), kPlaceholder.size(), nonce);
  return {
      200,
      std::move(body),
      "text/html; charset=utf-8",
      {{"Content-Security-Policy",
        fmt::format("default-src 'none'; script-src 'nonce-{}'; style-src 'unsafe-inline'; img-src data:; "
                    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
                    nonce)}}};
}

HttpResponse page(const RouteContext& /*http*/) { return chat_page(); }
HttpResponse docs(const RouteContext& /*http*/) { return html(kDocsPage); }

std::vector<Route> listed_routes(const RouteContext& http) {
  const bool has_infill =
      std::ranges::any_of(http.models.all(), [](const auto& model) { return model->card().supports_infill; });
  std::vector<Route> routes = all_routes();
  std::erase_if(routes, [&](const Route& route) {
    return (route.access_level == AccessLevel::kControl && !http.serving.options().control_routes) ||
           !serves(http.models, route) || (route.path == "/infill" && !has_infill);
  });
  return routes;
}

HttpResponse openapi(const RouteContext& http) {
  return json_response(openapi_document(listed_routes(http), http.serving.options()));
}

}  // namespace

HttpResponse chat_page() { return html(kChatPage); }

std::vector<Route> page_routes() {
  return without_model({
      {"GET", "/", AccessLevel::kAnyone, true, page, "A chat, live plots and client set-up"},
      {"GET", "/docs", AccessLevel::kDocs, false, docs, "Each route's schemas, with an example to send"},
      {"GET", "/redoc", AccessLevel::kDocs, false, docs, "The same as /docs"},
      {"GET", "/openapi.json", AccessLevel::kDocs, false, openapi, "The routes as an OpenAPI document"},
  });
}

}  // namespace sluice::server
