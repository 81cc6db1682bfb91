#include "api/completions.h"

#include <fmt/core.h>

#include <algorithm>

#include "api/choices_writer.h"
#include "api/parameters.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

constexpr int kDefaultMaxTokens = 16;

std::vector<Input> read_prompts(const Field& body) {
  const bool add_special_tokens = body["add_special_tokens"].boolean().value_or(true);
  const Field field = body["prompt"].required();
  const json::array* list = field.value().if_array();
  if (list != nullptr && list->empty()) field.refuse("text, token ids, or an array of either");
  const bool batch = list != nullptr && !list->front().is_number();
  // Many clients always send an empty one.
  std::optional<std::string> suffix;
  if (const Field given = body["suffix"]; given && given.value() != false && !given.text().empty())
    suffix = given.text();
  std::vector<Input> inputs;
  for (const Field& prompt : batch ? field.items(limits::kChoices) : std::vector{field}) {
    if (prompt.is_array()) {
      if (suffix) prompt.refuse("text when there is a suffix");
      inputs.emplace_back(prompt.token_ids());
    } else {
      inputs.emplace_back(TextInput{std::string(prompt.required().text()), add_special_tokens, suffix});
    }
  }
  return inputs;
}

// As in vLLM, a prompt that goes back as token ids is not repeated in `text` or `logprobs`.
bool echoes_text(const Field& body) {
  return body["echo"].boolean().value_or(false) && !body["return_token_ids"].boolean().value_or(false);
}

// The columns of a completion's `logprobs`.
struct LogprobTable {
  json::array text_offset;
  json::array token_logprobs;
  json::array tokens;
  json::array top_logprobs;
};

class CompletionWriter final : public ChoicesWriter {
 public:
  CompletionWriter(const Field& body, const Context& context)
      : ChoicesWriter(body, context, {"cmpl-", "text_completion", "text_completion"}),
        echo_(echoes_text(body)) {
    wants_logprobs_ = body["logprobs"] || lists_tokens_;
  }

 private:
  struct Progress {
    bool has_chunk = false;
    int64_t offset = 0;  // in characters
  };

  json::object full_choice(const Choice& choice) const override {
    json::object members{{"text", echo(choice) + choice.joined(Block::Kind::kText)}, {"logprobs", nullptr}};
    members["prompt_logprobs"] = wants_prompt_logprobs_ ? json::value(prompt_logprobs(choice)) : nullptr;
    members["prompt_token_ids"] =
        wants_token_ids_ ? json::value(id_array(prompt_of(choice).tokens)) : nullptr;
    return members;
  }

  json::value logprobs(const Choice& choice, std::span<const ScoredPosition> scores) override {
    return table(choice, false, scores, progress_[choice.index].offset);
  }

  json::value first_logprobs(const Choice& choice) override {
    progress_.resize(choices().size());
    return table(choice, echo_, {}, progress_[choice.index].offset);
  }

  json::object table(const Choice& choice, bool with_prompt, std::span<const ScoredPosition> scores,
                     int64_t& offset) const {
    LogprobTable columns;
    if (with_prompt && !choice.prompt.scores.empty()) {
      for (const ScoredPosition& position : choice.prompt.scores) add_row(columns, position, offset);
      columns.token_logprobs.front() = nullptr;
      columns.top_logprobs.front() = nullptr;
    }
    for (const ScoredPosition& position : scores) add_row(columns, position, offset);
    return {{"text_offset", std::move(columns.text_offset)},
            {"token_logprobs", std::move(columns.token_logprobs)},
            {"tokens", std::move(columns.tokens)},
            {"top_logprobs", std::move(columns.top_logprobs)}};
  }

  // Part of a character is spelled as OpenAI spells it, since all such tokens would read as U+FFFD.
  std::string token_key(const TokenScore& score) const {
    if (tokens_as_ids_) return id_key(score);
    if (is_utf8(score.bytes)) return score.bytes;
    std::string key = "bytes:";
    for (const char byte : score.bytes) key += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    return key;
  }

  static std::string id_key(const TokenScore& score) { return fmt::format("token_id:{}", score.token); }

  void add_row(LogprobTable& columns, const ScoredPosition& position, int64_t& offset) const {
    json::object top{{token_key(position.chosen), clamped_logprob(position.chosen.logprob)}};
    for (const TokenScore& score : position.top) {
      if (score.token == position.chosen.token) continue;
      // Two tokens may have the same bytes, such as a letter and its byte fallback.
      const std::string key = token_key(score);
      top[top.contains(key) ? id_key(score) : key] = clamped_logprob(score.logprob);
    }
    columns.top_logprobs.push_back(std::move(top));
    columns.text_offset.emplace_back(offset);
    columns.token_logprobs.emplace_back(clamped_logprob(position.chosen.logprob));
    columns.tokens.emplace_back(token_key(position.chosen));
    offset += std::ranges::count_if(position.chosen.bytes, [](char byte) { return (byte & 0xC0) != 0x80; });
  }

  std::string echo(const Choice& choice) const { return echo_ ? prompt_of(choice).transcript.text : ""; }

  void on_start() override { progress_.resize(choices().size()); }

  void before_output(const Choice& choice, const RequestOutput& output) override {
    Progress& progress = progress_[choice.index];
    if (echo_ && !progress.has_chunk) {
      begin_text(choice, echo(choice));
      stream_ += R"(,"logprobs":)";
      append_json(stream_, wants_logprobs_ ? json::value(table(choice, true, {}, progress.offset)) : nullptr);
      stream_ += ",\"finish_reason\":null}]}\n\n";
    }
    ChoicesWriter::before_output(choice, output);
  }

  void on_delta(const Choice& /*choice*/, std::string_view text) override { unsent_text_ += text; }

  // One chunk per RequestOutput, even with no text, so that benchmarks can measure inter-token latency.
  void after_output(const Choice& choice) override {
    begin_text(choice, unsent_text_);
    unsent_text_.clear();
    if (!wants_token_ids_) stream_ += R"(,"token_ids":null)";
    end_chunk(choice, choice.finished.has_value(), prompt_ids_member(choice));
  }

  void begin_text(const Choice& choice, std::string_view text) {
    begin_chunk(choice);
    stream_ += R"("text":)";
    append_quoted(stream_, text);
    const bool is_first = !std::exchange(progress_[choice.index].has_chunk, true);
    stream_ += R"(,"prompt_token_ids":)";
    stream_ += is_first && wants_token_ids_ ? to_json(id_array(prompt_of(choice).tokens)) : "null";
  }

  bool echo_;
  std::string unsent_text_;
  std::vector<Progress> progress_;
};

}  // namespace

Call read_completion(const Field& body, const Context& context) {
  refuse_unsupported(body, {"documents", "chat_template"});
  Call call{read_parameters(body), std::make_unique<CompletionWriter>(body, context)};
  GenerateRequest& request = call.request;
  request.inputs = read_prompts(body);
  request.n = body["n"].integer(1, limits::kChoices).value_or(1);
  if (request.n * request.inputs.size() > limits::kChoices) {
    body["n"].refuse(fmt::format("such that prompts times n is within the limit of {}", limits::kChoices));
  }
  if (body["best_of"].integer(1) > request.n) body["best_of"].refuse("at most n, as choices are not ranked");
  const bool echo = body["echo"].boolean().value_or(false);
  request.wants_transcript = echoes_text(body);
  SamplingParams& sampling = request.sampling;
  // An explicit null lifts the limit, as in vLLM.
  sampling.max_tokens = body["max_tokens"].integer(echo || sampling.prompt_logprobs ? 0 : 1);
  if (!body.value().as_object().contains("max_tokens")) sampling.max_tokens = kDefaultMaxTokens;
  sampling.logprobs = body["logprobs"].integer(-1);
  if (echoes_text(body) && !sampling.prompt_logprobs) sampling.prompt_logprobs = sampling.logprobs;
  return call;
}

}  // namespace sluice::api
