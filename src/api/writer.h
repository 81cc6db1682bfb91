// Accumulates RequestOutputs into an API response. Stream chunks are written as each output is added, and the
// non-streaming response from the accumulated state, so the two cannot differ.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/errors.h"
#include "api/json.h"
#include "api/score_aligner.h"
#include "sluice/generate_request.h"
#include "sluice/outputs.h"

namespace sluice::api {

// A content block: reasoning, text, or one tool call.
struct Block {
  enum class Kind { kReasoning, kText, kCall };
  Kind kind = Kind::kText;
  std::string text;  // a call's arguments
  std::string call_id;
  std::string name;
  int call_index = 0;
  bool truncated = false;            // a truncated call; its arguments are never valid JSON
  std::optional<CallResult> result;  // of a call that this server ran
  std::vector<size_t> scores;        // of its text, as indices into the choice's; see Writer::align_scores
};

struct Choice {
  int index = 0;
  PromptResult prompt;
  std::vector<Block> blocks;
  std::vector<int32_t> tokens;
  std::vector<ScoredPosition> scores;
  Transcript transcript;
  std::optional<Finished> finished;
  std::optional<RequestMetrics> metrics;
  int calls = 0;
  bool block_open = false;
  std::string held_arguments;  // see Writer::add_arguments

  std::string joined(Block::Kind kind) const;
};

struct Usage {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t cache_creation = 0;
  int64_t output = 0;
  int64_t reasoning = 0;
};

// What the server adds to a request.
struct Context {
  std::string model;       // the name to answer with
  std::string request_id;  // from the client's header; may be empty
  bool force_usage = false;
  bool tokens_as_ids = false;
  bool prompt_tokens_details = false;
  bool takes_images = false;
  std::span<const Tool> hosted_tools;  // those that this server can run
  std::string_view chat_template;
  bool per_request_metrics = false;
  bool has_parser = false;  // of tool calls or reasoning
  bool sampling_masks = false;
  bool derenders = false;
};

class Writer {
 public:
  explicit Writer(bool streams) : streams_(streams) {}
  virtual ~Writer() = default;

  // Call `start` once, then `add` until `finished`.
  void start(std::vector<RenderedPrompt> prompts, int n);
  void add(RequestOutput output);
  // Ends the choices that are open. Later outputs are ignored.
  void abort(Failure failure);
  bool finished() const { return open_choices_ == 0; }

  const Usage& usage() const { return usage_; }
  bool streams() const { return streams_; }
  // As the reply gives it, for aborting the request. Empty in an API that has its own way to cancel.
  virtual std::string_view id() const { return {}; }
  // Appends the server-sent events written since the last call.
  void take_stream(std::string& out);
  // Writes the event that resets the idle timeout of this API's clients.
  virtual void keep_alive() { stream_ += ": keep-alive\n\n"; }

  // Set once a choice has failed. The error then replaces the response.
  const std::optional<Failure>& failure() const { return failure_; }
  virtual std::string whole() const = 0;
  // The same bytes, in one or more pieces. It may move them out, so it is the last call.
  virtual std::vector<std::string> take_pieces() { return {whole()}; }

  json::value kv_transfer_params;  // for the whole response of a prefill server; else null

 protected:
  // Called only when streaming. The block in question is the choice's last.
  virtual void on_start() {}
  virtual void before_output(const Choice& /*choice*/, const RequestOutput& /*output*/) {}
  virtual void on_open(const Choice& /*choice*/) {}
  virtual void on_delta(const Choice& choice, std::string_view text) = 0;
  virtual void on_close(const Choice& /*choice*/) {}
  virtual void after_output(const Choice& /*choice*/) {}
  virtual void on_end() = 0;
  // Called after each output, streaming or not. Returning true drops the choice's scores.
  virtual bool consume_scores(const Choice& /*choice*/) { return false; }

  const std::vector<Choice>& choices() const { return choices_; }
  const std::vector<RenderedPrompt>& prompts() const { return prompts_; }
  const RenderedPrompt& prompt_of(const Choice& choice) const { return prompts_[choice.index / n_]; }

  // Whether any output has come.
  bool has_begun() const { return has_begun_; }
  // Has each text block list its logprobs. For a reply of one choice.
  void align_scores() { aligner_.emplace(); }
  void drop_reasoning() { drops_reasoning_ = true; }
  // vLLM's `metrics` of a finished request; null if it has several choices.
  json::value request_metrics() const;

  void send(const json::value& data);
  // With an `event:` line that repeats the data's type.
  void send_event(const json::object& data);

  std::string stream_;

 private:
  void apply(Choice& choice, Event& event);
  void open(Choice& choice, Block block);
  void extend(Choice& choice, std::string_view text);
  void add_text(Choice& choice, Block::Kind kind, std::string_view text);
  void add_arguments(Choice& choice, std::string_view text);
  void close(Choice& choice, bool call_ended = false);

  bool streams_;
  bool has_begun_ = false;
  bool drops_reasoning_ = false;
  std::optional<ScoreAligner> aligner_;
  int n_ = 1;
  size_t open_choices_ = 1;
  std::vector<RenderedPrompt> prompts_;
  std::vector<Choice> choices_;
  Usage usage_;
  std::optional<Failure> failure_;
};

// A parsed request, and the writer of its response.
struct Call {
  GenerateRequest request;
  std::unique_ptr<Writer> writer;
};

// 128 random bits in hexadecimal: clients lose turns when an id repeats, also across restarts.
std::string random_id();
int64_t unix_seconds();

// Adds `reasoning_cut` when the server closed the model's reasoning.
void note_reasoning_cut(const Choice& choice, json::object& reply);

}  // namespace sluice::api
