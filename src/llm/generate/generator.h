// Text generation: renders a request's prompts, and submits a sequence for each choice.
#pragma once

#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <vector>

#include "llm/generate/output_processor.h"
#include "llm/input_processor.h"
#include "llm/lora/registry.h"
#include "llm/request_queue.h"
#include "sluice/engine_args.h"
#include "sluice/request_stream.h"

namespace sluice::llm {

class SequenceGroup;

// Any thread may call any method.
class Generator {
 public:
  // `stop_tokens` are the model's own. `loras` and `recorder` may be null. All must outlive it.
  Generator(const EngineArgs& args, const InputProcessor& inputs, RequestQueue& queue,
            std::vector<Token> stop_tokens, const LoraRegistry* loras, Recorder* recorder);

  // Renders and tokenizes, so it may take a while. Throws RequestError.
  std::unique_ptr<RequestStream> submit(const GenerateRequest& request, SubmitOptions options);
  // Ends the open requests that have one of these ids, or with no list all of them. Returns their number.
  int abort(const std::optional<std::set<std::string>>& request_ids);
  // What guides and parses one choice.
  std::shared_ptr<chat::Reply> make_reply(const GenerateRequest& request, const Input& input,
                                          const chat::Prompt& prompt) const;

 private:
  struct Choice {
    engine::Request request;
    std::shared_ptr<OutputProcessor> output;
  };

  void check(const GenerateRequest& request) const;
  LoraAdapter find_adapter(const std::string& name) const;
  std::shared_ptr<RequestState> make_state(const GenerateRequest& request, SubmitOptions options) const;
  engine::Request make_engine_request(const GenerateRequest& request, const Prompt& prompt, int index);
  Transcript transcript(const Input& input, const chat::Prompt& prompt) const;
  // `length_penalty` is set for a beam search, which takes each prompt's `n` choices together.
  struct Submission {
    std::shared_ptr<SequenceGroup> group;
    std::vector<Choice> choices;
    size_t n = 1;
    std::optional<float> length_penalty;

    size_t stride() const { return length_penalty ? n : 1; }
    void start(size_t first);
  };

  void submit_choices(Submission submission);
  void track(std::string request_id, const std::shared_ptr<SequenceGroup>& group);

  struct OpenRequest {
    std::string id;
    std::weak_ptr<SequenceGroup> group;
  };

  const EngineArgs& args_;
  const InputProcessor& inputs_;
  RequestQueue& queue_;
  std::vector<Token> stop_tokens_;
  const LoraRegistry* loras_;
  Recorder* recorder_;
  std::mutex seeds_mutex_;
  std::mt19937_64 seeds_;  // for requests that bring none
  std::mutex open_mutex_;
  std::vector<OpenRequest> open_;  // with some that have ended
};

}  // namespace sluice::llm
