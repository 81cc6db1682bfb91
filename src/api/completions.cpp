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
  std::vector<Input> inputs;
  for (const Field& prompt : batch ? field.items(limits::kChoices) : std::vector{field}) {
    if (prompt.is_array()) {
      inputs.emplace_back(prompt.token_ids());
    } else {
      inputs.emplace_back(TextInput{std::string(prompt.required().text()), add_special_tokens});
    }
  }
  return inputs;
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
        echo_(body["echo"].boolean().value_or(false)) {
    wants_logprobs_ = static_cast<bool>(body["logprobs"]);
  }

 private:
  struct Progress {
    bool echoed = false;
    int64_t offset = 0;  // in characters
  };

  json::object full_choice(const Choice& choice) const override {
    json::object members{{"text", echo(choice) + choice.joined(Block::Kind::kText)}, {"logprobs", nullptr}};
    int64_t offset = 0;
    if (wants_logprobs_) members["logprobs"] = table(choice, echo_, choice.scores, offset);
    if (wants_prompt_logprobs_) members["prompt_logprobs"] = prompt_logprobs(choice);
    if (wants_token_ids_) members["prompt_token_ids"] = id_array(prompt_of(choice).tokens);
    return members;
  }

  json::value logprobs(const Choice& choice, std::span<const ScoredPosition> scores) override {
    return table(choice, false, scores, progress_[choice.index].offset);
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

  void add_row(LogprobTable& columns, const ScoredPosition& position, int64_t& offset) const {
    // Partial UTF-8 characters all serialize as U+FFFD. Converting here makes their keys collide, so that the
    // most likely one is kept.
    const auto key = [&](const TokenScore& score) {
      return parse_json(to_json(json::string(token_text(score))), "a token").as_string();
    };
    json::object top;
    for (const TokenScore& score : position.top) top.emplace(key(score), clamped_logprob(score.logprob));
    top.emplace(key(position.chosen), clamped_logprob(position.chosen.logprob));
    columns.top_logprobs.push_back(std::move(top));
    columns.text_offset.emplace_back(offset);
    columns.token_logprobs.emplace_back(clamped_logprob(position.chosen.logprob));
    columns.tokens.emplace_back(token_text(position.chosen));
    offset += std::ranges::count_if(position.chosen.bytes, [](char byte) { return (byte & 0xC0) != 0x80; });
  }

  std::string echo(const Choice& choice) const { return echo_ ? prompt_of(choice).transcript.text : ""; }

  void on_start() override { progress_.resize(choices().size()); }

  void before_output(const Choice& choice, const RequestOutput& output) override {
    Progress& progress = progress_[choice.index];
    if (echo_ && !std::exchange(progress.echoed, true)) {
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
    end_chunk(choice, choice.finished.has_value());
  }

  void begin_text(const Choice& choice, std::string_view text) {
    begin_chunk(choice);
    stream_ += R"("text":)";
    append_quoted(stream_, text);
  }

  bool echo_;
  std::string unsent_text_;
  std::vector<Progress> progress_;
};

}  // namespace

Call read_completion(const Field& body, const Context& context) {
  Call call{read_parameters(body), std::make_unique<CompletionWriter>(body, context)};
  GenerateRequest& request = call.request;
  request.inputs = read_prompts(body);
  request.n = body["n"].integer(1, limits::kChoices).value_or(1);
  if (request.n * request.inputs.size() > limits::kChoices) {
    body["n"].refuse(fmt::format("such that prompts times n is within the limit of {}", limits::kChoices));
  }
  if (body["best_of"].integer(1) > request.n) body["best_of"].refuse("at most n, as choices are not ranked");
  const bool echo = body["echo"].boolean().value_or(false);
  request.wants_transcript = echo;
  SamplingParams& sampling = request.sampling;
  // An explicit null lifts the limit, as in vLLM.
  sampling.max_tokens = body["max_tokens"].integer(echo || sampling.prompt_logprobs ? 0 : 1);
  if (!body.value().as_object().contains("max_tokens")) sampling.max_tokens = kDefaultMaxTokens;
  sampling.logprobs = body["logprobs"].integer(0);
  if (echo && !sampling.prompt_logprobs) sampling.prompt_logprobs = sampling.logprobs;
  return call;
}

}  // namespace sluice::api
