#include "client/connection.h"

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>

#include "net/http.h"

namespace sluice::client {
namespace {

namespace json = boost::json;

const json::value* find(const json::value& value, std::string_view pointer) {
  json::error_code error;
  return value.find_pointer(pointer, error);
}

// Null if it is not JSON.
json::value parse(std::string_view text) {
  json::error_code error;
  return json::parse(text, error);
}

std::string error_text(std::string_view body) {
  const json::value value = parse(body);
  for (const std::string_view pointer : {"/error/message", "/error", "/message", "/detail"}) {
    if (!text_at(value, pointer).empty()) return net::excerpt(text_at(value, pointer));
  }
  return net::excerpt(body);
}

net::Response send(const net::Request& request) {
  net::Response response;
  try {
    response = net::send(request);
  } catch (const net::ConnectionError& error) {
    throw std::runtime_error("no answer from " + request.url + " (" + error.what() +
                             "); check that the server is running there");
  }
  if (response.ok()) return response;
  throw std::runtime_error(request.url + " answered HTTP " + std::to_string(response.status) + ": " +
                           error_text(response.body) +
                           (response.status == 401 ? "; give its key with --api-key" : ""));
}

}  // namespace

Connection::Connection(std::string url, std::string api_key)
    : root_(std::move(url)), api_key_(std::move(api_key)) {
  while (root_.ends_with('/')) root_.pop_back();
  if (root_.ends_with("/v1")) root_.resize(root_.size() - 3);
}

std::string Connection::choose_model(const std::string& wanted) const {
  if (!wanted.empty()) return wanted;
  const json::value list = parse(send({.url = root_ + "/v1/models", .bearer = api_key_}).body);
  if (!has(list, "/data/0/id")) throw std::runtime_error(root_ + "/v1/models lists no model; name one");
  for (const json::value& card : list.at("data").as_array()) {
    if (text_at(card, "/supported_tasks/0") == "generate") return std::string(text_at(card, "/id"));
  }
  return std::string(text_at(list, "/data/0/id"));
}

std::optional<json::array> Connection::tokenize(const std::string& model, std::string_view text) const {
  // vLLM reads "prompt" and llama.cpp reads "content".
  const json::object body{
      {"model", model}, {"prompt", text}, {"content", text}, {"add_special_tokens", false}};
  try {
    const json::value answer =
        parse(send({.url = root_ + "/tokenize", .bearer = api_key_, .body = json::serialize(body)}).body);
    if (count_at(answer, "/tokens/0")) return find(answer, "/tokens")->get_array();
    return std::nullopt;
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

void Connection::stream(std::string_view path, const json::object& body,
                        const std::function<void(const json::value&)>& on_event) const {
  bool has_ended = false;
  const auto take_line = [&](std::string_view line) {
    if (line.starts_with("error:"))
      throw std::runtime_error("the server failed: " + error_text(line.substr(6)));
    if (!line.starts_with("data:")) return;
    const json::value event = parse(line.substr(5));
    if (has(event, "/error")) throw std::runtime_error("the server failed: " + error_text(line.substr(5)));
    has_ended = has_ended || (event.is_null() && line.find("[DONE]") != line.npos) ||
                has(event, "/choices/0/finish_reason");
    if (event.is_object()) on_event(event);
  };
  std::string pending;
  const auto take_bytes = [&](const net::Response&, std::string_view bytes) {
    for (size_t end = 0; (end = bytes.find('\n')) != bytes.npos; bytes.remove_prefix(end + 1)) {
      take_line(pending.append(bytes.substr(0, end)));
      pending.clear();
    }
    pending += bytes;
  };
  send({.url = root_ + "/v1" + std::string(path),
        .bearer = api_key_,
        .body = json::serialize(body),
        .on_body = take_bytes});
  take_line(pending);
  if (!has_ended) throw std::runtime_error("the server's stream ended before the reply did");
}

std::string_view text_at(const json::value& value, std::string_view pointer) {
  const json::value* found = find(value, pointer);
  return found != nullptr && found->is_string() ? std::string_view(found->get_string()) : std::string_view();
}

std::optional<int64_t> count_at(const json::value& value, std::string_view pointer) {
  const json::value* found = find(value, pointer);
  return found != nullptr && found->is_int64() ? std::optional(found->get_int64()) : std::nullopt;
}

bool has(const json::value& value, std::string_view pointer) {
  const json::value* found = find(value, pointer);
  return found != nullptr && !found->is_null();
}

}  // namespace sluice::client
