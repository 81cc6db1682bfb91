// A refusal of one request. Each API writes it in its own shape.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace sluice {

enum class ErrorKind { kInvalid, kContextOverflow, kNotFound, kOverloaded };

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
