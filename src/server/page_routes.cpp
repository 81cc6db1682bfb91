// The routes that people read in a browser, and the OpenAPI document.
#include <fmt/core.h>

#include <cctype>

#include "server/routes.h"

namespace sluice::server {
namespace {

namespace json = api::json;

constexpr std::string_view kHtmlType = "text/html; charset=utf-8";

constexpr std::string_view kPage =
#include "page.inc"
    ;

HttpResponse page(const Exchange& /*exchange*/) {
  return {200,
          std::string(kPage),
          kHtmlType,
          {{"Content-Security-Policy",
            "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
            "connect-src 'self'; "
            "frame-ancestors 'none'"}}};
}

bool is_listed(const Route& route, const Serving& serving) {
  return (route.audience != Audience::kControl || serving.options.control_routes) && serves(serving, route);
}

json::object operation(const Route& route) {
  json::object result{{"summary", route.summary},
                      {"responses",
                       {{"200", json::object{{"description", "Success"}}},
                        {"default", json::object{{"description", "An error, under the key `error`"}}}}}};
  if (route.path.find("{id}") != std::string_view::npos) {
    result["parameters"].emplace_array().push_back(
        {{"name", "id"}, {"in", "path"}, {"required", true}, {"schema", json::object{{"type", "string"}}}});
  } else if (route.method == "POST" && route.audience == Audience::kUser && !route.quick) {
    json::object content;
    content[route.needs == Ability::kTranscribe ? "multipart/form-data" : kJsonType] =
        api::parse_json(R"({"schema": {"type": "object"}})", "");
    result["requestBody"] = {{"required", true}, {"content", std::move(content)}};
  }
  if (route.audience >= Audience::kUser) result["security"] = api::parse_json(R"([{"key": []}, {}])", "");
  return result;
}

HttpResponse openapi(const Exchange& exchange) {
  const Options& options = exchange.serving.options;
  json::object paths;
  for (const Route& route : all_routes()) {
    if (!is_listed(route, exchange.serving)) continue;
    std::string method(route.method);
    for (char& letter : method) letter = static_cast<char>(std::tolower(letter));
    paths.emplace(route.path, json::object()).first->value().get_object()[method] = operation(route);
  }
  json::object document{
      {"openapi", "3.1.0"},
      {"info", {{"title", "sluice"}, {"version", SLUICE_VERSION}}},
      {"components",
       api::parse_json(R"({"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}})", "")},
      {"paths", std::move(paths)}};
  if (!options.root_path.empty())
    document["servers"].emplace_array().push_back(json::object{{"url", options.root_path}});
  return json_response(std::move(document));
}

HttpResponse docs(const Exchange& exchange) {
  std::string rows;
  for (const Route& route : all_routes()) {
    if (!is_listed(route, exchange.serving)) continue;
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
      {"GET", "/", Audience::kAnyone, true, page, "A chat, live plots and client set-up"},
      {"GET", "/docs", Audience::kDocs, true, docs, "This list"},
      {"GET", "/redoc", Audience::kDocs, true, docs, "This list"},
      {"GET", "/openapi.json", Audience::kDocs, true, openapi, "This list, as OpenAPI"},
  };
}

}  // namespace sluice::server
