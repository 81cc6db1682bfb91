// The client's side of the OpenAI API.
#pragma once

#include <boost/json/value.hpp>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace sluice::client {

// Every method throws std::runtime_error with one line, and may be called from several threads.
class Connection {
 public:
  Connection(std::string url, std::string api_key);

  // `wanted`, or if that is empty, the first model that the server lists, with any that generate text before
  // others.
  std::string choose_model(const std::string& wanted) const;
  // Nothing if the server has no /tokenize.
  std::optional<boost::json::array> tokenize(const std::string& model, std::string_view text) const;
  // Posts to a path under /v1 and passes on each event. An error event, or a stream cut short, throws.
  void stream(std::string_view path, const boost::json::object& body,
              const std::function<void(const boost::json::value&)>& on_event) const;

 private:
  std::string root_;  // without /v1
  std::string api_key_;
};

// What a JSON pointer such as "/choices/0/text" leads to, if it is there and of that type.
std::string_view text_at(const boost::json::value& value, std::string_view pointer);
std::optional<int64_t> count_at(const boost::json::value& value, std::string_view pointer);
bool has(const boost::json::value& value, std::string_view pointer);

}  // namespace sluice::client
