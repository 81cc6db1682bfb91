// The routes that people read in a browser, and the OpenAPI document.
#include <fmt/core.h>

#include "server/openapi.h"
#include "server/routes.h"

namespace sluice::server {
namespace {

constexpr std::string_view kHtmlType = "text/html; charset=utf-8";

constexpr std::string_view kPage =
#include "page.inc"
    ;

HttpResponse page(const RouteContext& /*http*/) {
  return {200,
          std::string(kPage),
          kHtmlType,
          {{"Content-Security-Policy",
            "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
            "connect-src 'self'; "
            "frame-ancestors 'none'"}}};
}

std::vector<Route> listed_routes(const Serving& serving) {
  std::vector<Route> routes = all_routes();
  std::erase_if(routes, [&](const Route& route) {
    return (route.access_level == AccessLevel::kControl && !serving.options().control_routes) ||
           !serves(serving, route);
  });
  return routes;
}

HttpResponse openapi(const RouteContext& http) {
  return json_response(openapi_document(listed_routes(http.serving), http.serving.options()));
}

HttpResponse docs(const RouteContext& http) {
  std::string rows;
  for (const Route& route : listed_routes(http.serving)) {
    rows += fmt::format("<tr><td>{}<td><code>{}</code><td>{}\n", route.method, route.path, route.summary);
  }
  return {200,
          "<!doctype html><meta charset=utf-8><title>sluice routes</title>"
          "<style>:root{color-scheme:light dark}body{font:15px system-ui;margin:2em}td{padding:.2em 1.5em "
          ".2em 0}</style>"
          "<h1>sluice routes</h1><p>Also as <a href=openapi.json>openapi.json</a>.<table>\n" +
              rows + "</table>\n",
          kHtmlType};
}

}  // namespace

std::vector<Route> page_routes() {
  return {
      {"GET", "/", AccessLevel::kAnyone, true, page, "A chat, live plots and client set-up"},
      {"GET", "/docs", AccessLevel::kDocs, true, docs, "This list"},
      {"GET", "/redoc", AccessLevel::kDocs, true, docs, "This list"},
      {"GET", "/openapi.json", AccessLevel::kDocs, false, openapi, "This list as OpenAPI, with schemas"},
  };
}

}  // namespace sluice::server
