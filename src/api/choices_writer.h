// What /v1/chat/completions and /v1/completions share: a response with `choices`, streamed as chunks.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "api/field.h"
#include "api/json_columns.h"
#include "api/writer.h"

namespace sluice::api {

// How a token is shown in logprobs.
enum class TokenForm { kText, kId, kIdWithoutBytes };

class ChoicesWriter : public Writer {
 public:
  std::string_view id() const override { return id_; }
  std::string whole() const override;
  std::vector<std::string> take_pieces() override { return pieces(std::move(logprobs_)); }

 protected:
  struct Names {
    std::string_view id_prefix;
    std::string_view response_object;
    std::string_view chunk_object;
    std::string_view id_key = "id";
    std::string_view output_mode;  // of /inference/v1/generate
  };
  ChoicesWriter(const Field& body, const Context& context, const Names& names);

  // The members of a choice other than `index` and those that tell how it finished. The value of
  // `logprobs` is filled in later, if they are wanted.
  virtual json::object full_choice(const Choice& choice) const = 0;
  virtual void add_members(json::object& /*reply*/) const {}
  virtual json::value logprobs(const Choice& choice, std::span<const ScoredPosition> scores) = 0;
  // What a choice's logprobs start with, in the same form.
  virtual json::value first_logprobs(const Choice& choice) { return logprobs(choice, {}); }

  // A chunk is `begin_chunk`, then members appended to the stream, then `end_chunk`. They are written as text
  // because this runs for every token. A RequestOutput's logprobs and token ids go out with its first chunk.
  void begin_chunk(const Choice& choice);
  // `members` are further ones of the chunk itself, each after a comma.
  void end_chunk(const Choice& choice, bool last = false, std::string_view members = {});
  // A chunk that goes before a choice's first output, and counts none of its tokens.
  void send_opening(const Choice& choice, std::string_view of_choice, std::string_view of_chunk);
  // The `prompt_token_ids` of a choice's first chunk with tokens, in that form.
  std::string prompt_ids_member(const Choice& choice) const;
  bool has_unsent_tokens() const { return unsent_tokens_ > 0 && (wants_logprobs_ || wants_token_ids_); }

  void before_output(const Choice& choice, const RequestOutput& output) override;
  void on_end() override;
  bool consume_scores(const Choice& choice) override;

  json::array prompt_logprobs(const Choice& choice) const;
  TokenForm token_form() const;

  bool wants_logprobs_ = false;
  bool wants_token_ids_;
  bool wants_prompt_logprobs_;
  bool tokens_as_ids_;
  bool lists_tokens_;  // logprob_token_ids names the alternatives
  size_t prompt_logprob_start_ = 0;

 private:
  json::object envelope(std::string_view object) const;
  std::vector<std::string> pieces(std::vector<JsonColumns> logprobs) const;

  Names names_;
  std::string id_;
  std::string model_;
  int64_t created_ = unix_seconds();
  bool wants_metrics_;
  bool is_from_tokens_;
  bool final_usage_;
  bool continuous_usage_;
  std::string chunk_start_;
  std::vector<JsonColumns> logprobs_;  // of each choice, unless streaming
  size_t logprob_bytes_ = 0;
  size_t unsent_tokens_ = 0;
  size_t counted_tokens_ = 0;  // of the choice that is being written
};

// Clamps to -9999 as vLLM does, because JSON has no minus infinity.
double clamped_logprob(float logprob);

// The entries of `logprobs.content` in a chat reply, which the Responses API has too.
// With `adds_chosen`, the sampled token is always among the alternatives.
json::array chat_logprobs(std::span<const ScoredPosition> scores, TokenForm form, bool adds_chosen = false);

json::array id_array(std::span<const int32_t> tokens);

}  // namespace sluice::api
