// Error responses in OpenAI's and Anthropic's formats.
#pragma once

#include <exception>
#include <string>

#include "api/json.h"

namespace sluice::api {

enum class Protocol { kOpenAi, kAnthropic };

struct Failure {
  int status = 500;
  std::string message;
  std::string field;
  std::string code;  // a named code that clients match on; if empty, the status is used, as in vLLM
};

// Only a RequestError's message is passed on: any other may hold a path or an address.
Failure to_failure(const std::exception& error);

json::object error_body(Protocol protocol, const Failure& failure);

}  // namespace sluice::api
