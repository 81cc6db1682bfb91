// A request's life: its prompts are rendered, each choice is submitted, and RequestOutputs come back.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <vector>

#include "base/worker_pool.h"
#include "chat/processor.h"
#include "service/choice_listener.h"
#include "service/runner.h"
#include "sluice/generate_request.h"
#include "sluice/outputs.h"
#include "sluice/request_stream.h"

namespace sluice::service {

class Adapters;
class Images;
class Sequences;
class ToolServers;
struct Picture;

struct Options {
  int max_model_len = 0;
  int vocab_size = 0;
  std::vector<Token> stop_tokens;
  std::map<std::string, std::string> special_tokens;  // by role, such as "eos_token"
  SamplingParams defaults;                            // only its optional numbers are read
  std::optional<int> max_output_tokens;
  std::optional<uint64_t> seed;  // of the seeds given to requests that bring none
  int max_logprobs = 20;
  int max_open_sequences = 4096;
  int stream_interval = 1;
  bool priority_scheduling = false;
  bool exclude_tools_when_tool_choice_none = false;
  std::filesystem::path record;
  TraceOptions traces;
  bool log_requests = false;
  bool log_outputs = false;
  size_t max_log_bytes = SIZE_MAX;
  std::shared_ptr<Adapters> adapters;        // null without --enable-lora
  std::shared_ptr<const ToolServers> tools;  // null without --tool-server
  std::shared_ptr<Images> images;            // null for a model that reads text only
};

struct Prompt : chat::Prompt {
  engine::Media media;                                   // its spans have no values until the request starts
  std::vector<std::shared_ptr<const Picture>> pictures;  // for each span
};

// Any thread may call any method. Those that render may take a while, and throw RequestError.
class Service {
 public:
  Service(std::unique_ptr<chat::Processor> processor, std::unique_ptr<Runner> runner, Options options,
          Observer& observer);

  const chat::Processor& processor() const { return *processor_; }
  const Options& options() const { return options_; }
  Runner& runner() const { return *runner_; }
  int open_sequences() const { return open_sequences_; }

  void check_tokens(std::span<const Token> tokens, const std::string& field) const;
  // With no regard to the context's size.
  Prompt render(const Input& input, std::string_view cache_salt = {}) const {
    return render(input, cache_salt, SIZE_MAX);
  }
  // Truncated as asked, and refused if it leaves no room.
  Prompt render_to_fit(const Input& input, const GenerateRequest& generation) const;
  // The request's sampling with the defaults filled in and `max_tokens` lowered to what fits.
  SamplingParams resolve(const SamplingParams& asked, size_t prompt_tokens) const;

  // A job that is not `streamed` reports in larger pieces.
  std::unique_ptr<RequestStream> start(const GenerateRequest& generation, bool streamed, Origin origin = {});

 private:
  friend class Submitter;

  struct Choice {
    engine::Request request;
    chat::Reply* reply = nullptr;
    std::vector<std::shared_ptr<const Picture>> pictures;
  };

  std::unique_ptr<RequestStream> start_choices(const GenerateRequest& generation, bool streamed,
                                               Origin origin);
  void encode_and_submit(Sequences& sequences, std::vector<Choice>& choices) const;
  void check_room(int sequences) const;
  void check(const GenerateRequest& generation) const;
  Prompt render(const Input& input, std::string_view cache_salt, size_t most_tokens) const;
  engine::Request make_request(const GenerateRequest& generation, const Prompt& prompt, int index);
  std::shared_ptr<chat::Reply> make_reply(const GenerateRequest& generation, const Input& input,
                                          const chat::Prompt& prompt) const;
  Transcript transcript(const Input& input, const chat::Prompt& prompt) const;

  Options options_;
  Observer& observer_;
  std::atomic<int> open_sequences_ = 0;
  std::mutex seeds_mutex_;
  std::mt19937_64 seeds_;
  std::unique_ptr<chat::Processor> processor_;
  std::unique_ptr<Recorder> recorder_;
  std::unique_ptr<Tracer> tracer_;
  std::unique_ptr<Runner> runner_;  // late, because it finishes open sequences as it is destroyed
  WorkerPool tool_threads_;         // these two later still, because they submit
  WorkerPool image_thread_;
};

}  // namespace sluice::service
