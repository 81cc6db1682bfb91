// Runs one request of a batch file: `api` reads it, the LLM answers it, and `api` writes the reply.
#pragma once

#include <semaphore>
#include <string>
#include <string_view>

#include "api/field.h"
#include "server/serving.h"

namespace sluice::cli {

// What the server would have answered.
struct BatchResponse {
  int status = 200;
  std::string body;
};

// Any thread may call `run`.
class BatchRunner {
 public:
  explicit BatchRunner(server::Serving& serving) : serving_(serving) {}

  // Throws RequestError if `url` is not one that a batch may name.
  static std::string_view read_url(const api::Field& url);

  // Waits for the whole reply. `url` is from `read_url`. A failure is a response too.
  BatchResponse run(std::string_view url, const api::Field& body);

 private:
  // Rendering a prompt takes many times its size in memory, so only this many do it at once.
  static constexpr int kMaxRendering = 8;

  std::unique_ptr<api::Writer> generate(std::string_view url, const api::Field& body, api::Call call,
                                        const std::string& adapter);
  BatchResponse respond(std::string_view url, const api::Field& body, const server::SelectedModel& model);
  BatchResponse pool(std::string_view url, const api::Field& body, const api::Context& context);
  BatchResponse dispatch(std::string_view url, const api::Field& body);

  server::Serving& serving_;
  std::counting_semaphore<kMaxRendering> rendering_{kMaxRendering};
};

}  // namespace sluice::cli
