// vLLM's derendering: the tokens that /inference/v1/generate gave, as a chat completion or a completion.
#pragma once

#include <functional>

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

// What derendering needs of the model. The functions may throw RequestError.
struct Derenderer {
  // Takes a choice's further tokens, and gives their events. With a reason, they are its last.
  using Parser = std::function<std::vector<Event>(std::span<const int32_t>, std::optional<FinishReason>)>;
  struct Prompt {
    RenderedPrompt rendered;
    std::function<Parser()> make_parser;  // for each of its choices
  };

  int max_model_len = 0;
  int max_logprobs = 0;  // negative for no limit
  std::function<std::string(int32_t token)> bytes;
  // `tokens` is the input's prompt, or empty to have it rendered. The request outlives the result.
  std::function<Prompt(const GenerateRequest& request, const Input& input, std::vector<int32_t> tokens)>
      prompt;
};

// Either gives a whole reply, or with `stream` one chunk and the state that the next call must bring.
json::object derender_chat(const Field& body, const Context& context, const Derenderer& model);
json::object derender_completion(const Field& body, const Context& context, const Derenderer& model);

}  // namespace sluice::api
