// A request body for the API that FUZZ_API names. It must be rejected with a 4xx, or get a valid JSON
// response.
#include <map>

#include "api/chat_completions.h"
#include "api/completions.h"
#include "api/messages.h"
#include "api/responses.h"
#include "fuzz/fuzz.h"
#include "sluice/error.h"

using namespace sluice;

namespace {

using Reader = api::Call (*)(const api::Field&, const api::Context&);

api::Call read_response(const api::Field& body, const api::Context& context) {
  const auto find = [](std::string_view id) -> std::optional<api::StoredResponse> {
    if (!id.starts_with("resp_")) return std::nullopt;
    return api::StoredResponse{R"({"id": "resp_1", "status": "completed", "output": []})", "[]"};
  };
  return api::read_response(body, context, find).call;
}

Reader chosen_reader() {
  const std::map<std::string_view, Reader> readers = {{"chat", api::read_chat_completion},
                                                      {"completions", api::read_completion},
                                                      {"messages", api::read_messages},
                                                      {"responses", read_response}};
  const char* name = std::getenv("FUZZ_API");
  fuzz::require(name != nullptr && readers.contains(name), "FUZZ_API names an API");
  return readers.at(name);
}

void write_reply(api::Writer& writer, const SamplingParams& sampling) {
  const ScoredPosition score{{3, -0.5F, 1, "\xE2"}, {{4, -2.0F, 2, "\""}}};
  writer.start({{.tokens = {1, 2}}}, 1);
  writer.add(
      {.prompt = PromptResult{.scores = std::vector(sampling.prompt_logprobs ? 2 : 0, score)},
       .tokens = {3},
       .scores = std::vector(sampling.logprobs ? 1 : 0, score),
       .events = {ReasoningDelta{"So."}, TextDelta{"Yes."}, CallStart{"call_1", "shell"},
                  CallArguments{R"({"input": "ls"})"}, CallEnd{}, Finished{FinishReason::kToolCalls}}});
  if (!writer.streams()) api::parse_object(writer.whole(), "the reply");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Reader read = chosen_reader();
  api::Call call;
  try {
    const api::json::value body = api::parse_object(fuzz::as_text(data, size), "the body");
    call = read(api::Field(body), {.model = "model"});
  } catch (const RequestError& error) {
    const api::Failure failure = api::to_failure(error);
    fuzz::require(failure.status < 500 && failure.message.size() < 4096, "a refusal is short, and no 5xx");
    api::parse_object(api::to_json(api::error_body(api::Protocol::kOpenAi, failure)), "the error");
    return 0;
  }
  write_reply(*call.writer, call.request.sampling);
  return 0;
}
