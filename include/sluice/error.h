// What LLM throws when its caller is at fault.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace sluice {

// A fault in EngineArgs. The message names the field, or the flag of the same name, and the value.
class ConfigError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class ErrorKind { kInvalid, kContextOverflow, kNotFound, kOverloaded };

// One request is refused. The LLM goes on serving others.
class RequestError : public std::runtime_error {
 public:
  // `message` is shown to the client: it names the field and the value, and no path or address.
  RequestError(std::string field, const std::string& message, ErrorKind kind = ErrorKind::kInvalid)
      : std::runtime_error(message), field_(std::move(field)), kind_(kind) {}

  const std::string& field() const { return field_; }
  ErrorKind kind() const { return kind_; }

 private:
  std::string field_;
  ErrorKind kind_;
};

}  // namespace sluice
