#include "server/openapi.h"

#include <fmt/core.h>
#include <yaml-cpp/yaml.h>

#include <boost/json/parse.hpp>
#include <cctype>

namespace sluice::server {
namespace {

namespace json = api::json;

constexpr std::string_view kSource =
#include "openapi.inc"
    ;

json::value expanded(const YAML::Node& node);

void add_members(const YAML::Node& members, json::object& schema) {
  json::object properties;
  json::array required;
  for (const auto& member : members) {
    std::string name = member.first.Scalar();
    if (name.ends_with('!')) {
      name.pop_back();
      required.emplace_back(name);
    }
    properties[name] = expanded(member.second);
  }
  schema.emplace("type", "object");
  schema["properties"] = std::move(properties);
  if (!required.empty()) schema["required"] = std::move(required);
}

// As JSON, with the file's two shorthands written out.
json::value expanded(const YAML::Node& node) {
  if (node.IsNull()) return nullptr;
  if (node.IsScalar()) {
    const bool quoted = node.Tag() == "!";
    json::error_code error;
    json::value typed = json::parse(node.Scalar(), error);
    return quoted || error ? json::value(node.Scalar()) : std::move(typed);
  }
  if (node.IsSequence()) {
    json::array items;
    for (const auto& item : node) items.push_back(expanded(item));
    return items;
  }
  json::object object;
  for (const auto& member : node) {
    const std::string& key = member.first.Scalar();
    if (key == "members") {
      add_members(member.second, object);
    } else if (key == "$ref") {
      object[key] = "#/components/schemas/" + member.second.Scalar();
    } else {
      object[key] = expanded(member.second);
    }
  }
  return object;
}

std::string entry_name(const Route& route) { return fmt::format("{} {}", route.method, route.path); }

const json::object& source() {
  static const json::value parsed = [] {
    json::value file = expanded(YAML::Load(std::string(kSource)));
    for (const Route& route : all_routes()) {
      if (!file.at("routes").as_object().contains(entry_name(route)))
        throw std::logic_error("openapi.yaml has no entry for " + entry_name(route));
    }
    return file;
  }();
  return parsed.as_object();
}

json::object with_schema(json::value schema) { return {{"schema", std::move(schema)}}; }

// As is usual before OpenAPI 3.2, a stream's schema is that of one event.
json::object event_schema(const json::value& data, bool ends_with_done) {
  json::value text = {{"type", "string"}, {"contentMediaType", kJsonType}, {"contentSchema", data}};
  if (ends_with_done) text = json::object{{"anyOf", json::array{json::object{{"const", "[DONE]"}}, text}}};
  return {{"type", "object"}, {"properties", json::object{{"data", std::move(text)}}}};
}

json::object success(const json::object& entry) {
  json::object content;
  if (const json::value* reply = entry.if_contains("reply")) content[kJsonType] = with_schema(*reply);
  for (const std::string_view key : {"events", "chunks"}) {
    if (const json::value* data = entry.if_contains(key))
      content["text/event-stream"] = with_schema(event_schema(*data, key == "chunks"));
  }
  if (const json::value* types = entry.if_contains("text")) {
    for (const json::value& type : types->as_array())
      content[type.as_string()] = with_schema(json::object{{"type", "string"}});
  }
  json::object response{{"description", "Success"}};
  if (!content.empty()) response["content"] = std::move(content);
  return response;
}

json::object responses(const Route& route, const json::object& entry, bool keyed) {
  json::object all;
  all["200"] = success(entry);
  const std::string_view shape = route.path.starts_with("/v1/messages") ? "AnthropicError" : "Error";
  const auto add = [&](std::string_view group) {
    for (const auto& error : source().at("errors").at(group).as_object())
      all[error.key()] = {{"$ref", fmt::format("#/components/responses/{}", shape)},
                          {"description", error.value()}};
  };
  add("always");
  if (keyed) add("keyed");
  const json::value* query = entry.if_contains("query");
  if (entry.contains("body") || entry.contains("form") ||
      (query != nullptr && query->as_object().contains("model")) ||
      route.path.find('{') != std::string_view::npos)
    add("naming");
  return all;
}

json::array parameters(const Route& route, const json::object& entry) {
  json::array all;
  if (route.path.find("{id}") != std::string_view::npos) {
    all.push_back(
        {{"name", "id"}, {"in", "path"}, {"required", true}, {"schema", json::object{{"type", "string"}}}});
  }
  if (const json::value* query = entry.if_contains("query")) {
    for (const auto& parameter : query->as_object())
      all.push_back({{"name", parameter.key()}, {"in", "query"}, {"schema", parameter.value()}});
  }
  return all;
}

json::object operation(const Route& route, const Options& options) {
  const json::object& entry = source().at("routes").at(entry_name(route)).as_object();
  const bool keyed = route.access_level >= AccessLevel::kUser ||
                     (route.access_level == AccessLevel::kMonitor && options.metrics_need_key);
  json::object result{{"summary", route.summary}};
  if (json::array list = parameters(route, entry); !list.empty()) result["parameters"] = std::move(list);
  for (const std::string_view key : {"body", "form"}) {
    if (!entry.contains(key)) continue;
    json::object media = with_schema(entry.at(key));
    if (const json::value* example = entry.if_contains("example")) media["example"] = *example;
    json::object content;
    content[key == "body" ? kJsonType : "multipart/form-data"] = std::move(media);
    result["requestBody"] = {{"required", true}, {"content", std::move(content)}};
  }
  result["responses"] = responses(route, entry, keyed);
  if (keyed && !options.access.api_keys.empty()) result["security"] = source().at("security");
  return result;
}

}  // namespace

json::object openapi_document(std::span<const Route> listed, const Options& options) {
  json::object paths;
  for (const Route& route : listed) {
    std::string method(route.method);
    for (char& letter : method) letter = static_cast<char>(std::tolower(letter));
    paths.emplace(route.path, json::object()).first->value().get_object()[method] = operation(route, options);
  }
  json::object document{
      {"openapi", "3.1.0"},
      {"info",
       {{"title", "sluice"}, {"version", SLUICE_VERSION}, {"description", source().at("description")}}},
      {"paths", std::move(paths)},
      {"components", source().at("components")}};
  if (!options.root_path.empty())
    document["servers"].emplace_array().push_back(json::object{{"url", options.root_path}});
  return document;
}

}  // namespace sluice::server
