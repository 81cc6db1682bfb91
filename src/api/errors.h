// A failure, in the shape of each family of APIs.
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
  std::string code;  // where clients look for a word; else the status is given, as vLLM does
};

// Only a RequestError's message is passed on: any other may hold a path or an address.
Failure to_failure(const std::exception& error);

json::object error_body(Protocol protocol, const Failure& failure);

}  // namespace sluice::api
