#include "api/errors.h"

#include "sluice/error.h"

namespace sluice::api {
namespace {

struct ErrorTypes {
  const char* openai;
  const char* anthropic;
};

ErrorTypes error_types(int status) {
  switch (status) {
    case 401:
      return {"AuthenticationError", "authentication_error"};
    case 403:
      return {"PermissionDeniedError", "permission_error"};
    case 404:
      return {"NotFoundError", "not_found_error"};
    case 413:
      return {"BadRequestError", "request_too_large"};
    case 429:
      return {"RateLimitError", "rate_limit_error"};
    case 503:
      return {"ServiceUnavailableError", "overloaded_error"};
    default:
      return status < 500 ? ErrorTypes{"BadRequestError", "invalid_request_error"}
                          : ErrorTypes{"InternalServerError", "api_error"};
  }
}

}  // namespace

Failure to_failure(const std::exception& error) {
  const auto* refusal = dynamic_cast<const RequestError*>(&error);
  if (refusal == nullptr) return {500, "the server failed on this request; its log has the cause"};
  Failure failure{400, refusal->what(), refusal->field()};
  switch (refusal->kind()) {
    case ErrorKind::kInvalid:
      break;
    case ErrorKind::kContextOverflow:
      failure.code = "context_length_exceeded";
      break;
    case ErrorKind::kNotFound:
      failure.status = 404;
      break;
    case ErrorKind::kOverloaded:
      failure.status = 429;
      failure.code = "rate_limit_exceeded";
      break;
  }
  return failure;
}

json::object error_body(Protocol protocol, const Failure& failure) {
  const ErrorTypes types = error_types(failure.status);
  if (protocol == Protocol::kAnthropic) {
    return {{"type", "error"}, {"error", {{"type", types.anthropic}, {"message", failure.message}}}};
  }
  // OpenAI's clients type the code as a string.
  const std::string code = failure.code.empty() ? std::to_string(failure.status) : failure.code;
  json::object error{
      {"message", failure.message}, {"type", types.openai}, {"param", nullptr}, {"code", code}};
  if (!failure.field.empty()) error["param"] = failure.field;
  return {{"error", std::move(error)}};
}

}  // namespace sluice::api
