// What /v1/chat/completions and /v1/completions share: a response with `choices`, streamed as chunks.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "api/field.h"
#include "api/writer.h"

namespace sluice::api {

class ChoicesWriter : public Writer {
 public:
  std::string whole() const override;

 protected:
  struct Names {
    std::string_view id_prefix;
    std::string_view response_object;
    std::string_view chunk_object;
    std::string_view id_key = "id";
  };
  ChoicesWriter(const Field& body, const Context& context, const Names& names);

  // The members of a choice other than `index` and those that tell how it finished.
  virtual json::object full_choice(const Choice& choice) const = 0;
  virtual void add_members(json::object& /*reply*/) const {}
  virtual json::value logprobs(const Choice& choice, std::span<const ScoredPosition> scores) = 0;

  // A chunk is `begin_chunk`, then members appended to the stream, then `end_chunk`. They are written as text
  // because this runs for every token. A RequestOutput's logprobs and token ids go out with its first chunk.
  void begin_chunk(const Choice& choice);
  void end_chunk(const Choice& choice, bool last = false);
  bool has_unsent_tokens() const { return unsent_tokens_ > 0 && (wants_logprobs_ || wants_token_ids_); }

  void before_output(const Choice& choice, const RequestOutput& output) override;
  void on_end() override;

  std::string token_text(const TokenScore& score) const;
  json::array prompt_logprobs(const Choice& choice) const;

  bool wants_logprobs_ = false;
  bool wants_token_ids_;
  bool wants_prompt_logprobs_;
  bool tokens_as_ids_;

 private:
  json::object envelope(std::string_view object) const;

  Names names_;
  std::string id_;
  std::string model_;
  int64_t created_ = unix_seconds();
  bool final_usage_;
  bool continuous_usage_;
  std::string chunk_start_;
  size_t unsent_tokens_ = 0;
};

// Clamps to -9999 as vLLM does, because JSON has no minus infinity.
double clamped_logprob(float logprob);

// The entries of `logprobs.content` in a chat reply, which the Responses API has too.
json::array chat_logprobs(std::span<const ScoredPosition> scores, bool tokens_as_ids);

json::array id_array(std::span<const int32_t> tokens);

}  // namespace sluice::api
