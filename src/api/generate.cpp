#include "api/generate.h"

#include <fmt/core.h>

#include <cmath>

#include "api/chat_completions.h"
#include "api/choices_writer.h"
#include "api/features.h"
#include "api/parameters.h"
#include "api/parse_context.h"
#include "api/vector_encoding.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

json::object id_logprob(const TokenScore& score) {
  return {{"token_id", score.token}, {"logprob", clamped_logprob(score.logprob)}, {"rank", score.rank}};
}

// A NumPy file in base64, with a row for each scored position.
std::string listed_logprobs(std::span<const ScoredPosition> scores) {
  size_t width = 0;
  for (const ScoredPosition& position : scores) width = std::max(width, position.listed_logprobs.size());
  std::vector<float> table(scores.size() * width, -INFINITY);
  for (size_t row = 0; row < scores.size(); ++row)
    std::ranges::copy(scores[row].listed_logprobs, table.begin() + row * width);
  return to_base64(npy_file(table, scores.size(), width));
}

class GenerateWriter final : public ChoicesWriter {
 public:
  GenerateWriter(const Field& body, const Context& context, bool as_text)
      : ChoicesWriter(body, context,
                      {"", "generate", "generate.chunk", "request_id", as_text ? "text" : "tokens"}),
        as_text_(as_text),
        returns_prompt_(wants_token_ids_),
        wants_masks_(context.sampling_masks),
        lists_prompt_tokens_(!body["sampling_params"]["prompt_logprob_token_ids"].items().empty()) {
    prompt_logprob_start_ = body["sampling_params"]["prompt_logprob_start"].integer(0).value_or(0);
    wants_token_ids_ = true;
    wants_logprobs_ =
        body["sampling_params"]["logprobs"] || !body["sampling_params"]["logprob_token_ids"].items().empty();
    wants_prompt_logprobs_ = static_cast<bool>(body["sampling_params"]["prompt_logprobs"]);
  }

 private:
  json::object full_choice(const Choice& choice) const override {
    json::object members{{"logprobs", nullptr}};
    if (as_text_) members["text"] = choice.joined(Block::Kind::kText);
    if (wants_masks_) members["sampling_mask"] = masks_.at(choice.index);
    return members;
  }

  static json::array masks_of(const Choice& choice) {
    json::array masks;
    for (const ScoredPosition& position : choice.scores) masks.push_back(id_array(position.sampling_mask));
    return masks;
  }

  bool consume_scores(const Choice& choice) override {
    if (wants_masks_ && !streams() && !failure()) {
      masks_.resize(choices().size());
      for (json::value& mask : masks_of(choice)) {
        mask_tokens_ += mask.get_array().size();
        masks_[choice.index].push_back(std::move(mask));
      }
      if (mask_tokens_ > limits::kSamplingMaskTokens) {
        abort(
            {400,
             fmt::format("the reply's sampling masks pass the limit of {} tokens; stream it, or lower top_k",
                         limits::kSamplingMaskTokens),
             "top_k"});
      }
    }
    return ChoicesWriter::consume_scores(choice);
  }

  void add_members(json::object& reply) const override {
    if (returns_prompt_) reply["prompt_token_ids"] = id_array(prompts().front().tokens);
    reply["prompt_logprobs"] =
        wants_prompt_logprobs_ ? json::value(prompt_logprobs(choices().front())) : nullptr;
    const std::span<const ScoredPosition> scores = choices().front().prompt.scores;
    if (lists_prompt_tokens_ && !scores.empty())
      reply["prompt_token_id_logprobs"] = listed_logprobs(scores.subspan(prompt_logprob_start_ + 1));
  }

  json::value logprobs(const Choice& /*choice*/, std::span<const ScoredPosition> scores) override {
    return scored(scores);
  }

  json::value scored(std::span<const ScoredPosition> scores) const {
    if (as_text_) return json::object{{"content", chat_logprobs(scores, token_form())}};
    json::array content;
    for (const ScoredPosition& position : scores) {
      json::array top;
      top.push_back(id_logprob(position.chosen));
      for (const TokenScore& score : position.top) {
        if (score.token != position.chosen.token) top.push_back(id_logprob(score));
      }
      content.push_back(id_logprob(position.chosen));
      content.back().get_object()["top_logprobs"] = std::move(top);
    }
    return json::object{{"content", std::move(content)}};
  }

  void on_delta(const Choice& /*choice*/, std::string_view text) override { unsent_text_ += text; }

  void after_output(const Choice& choice) override {
    begin_chunk(choice);
    if (as_text_) {
      stream_ += R"("text":)";
      append_quoted(stream_, unsent_text_);
    } else {
      stream_.pop_back();  // the comma before a first member
    }
    if (wants_masks_) append_json(stream_.append(R"(,"sampling_mask":)"), masks_of(choice));
    unsent_text_.clear();
    end_chunk(choice, choice.finished.has_value(), prompt_ids_member(choice));
  }

  bool as_text_;
  bool returns_prompt_;
  bool wants_masks_;
  bool lists_prompt_tokens_;
  std::string unsent_text_;
  std::vector<json::array> masks_;  // of each choice, unless streaming
  size_t mask_tokens_ = 0;
};

json::value structured_outputs(const OutputFormat& format) {
  switch (format.kind) {
    case OutputFormat::Kind::kText:
      break;
    case OutputFormat::Kind::kJsonObject:
      return json::object{{"json_object", true}};
    case OutputFormat::Kind::kJsonSchema:
      return json::object{{"json", format.definition}};
    case OutputFormat::Kind::kRegex:
      return json::object{{"regex", format.definition}};
    case OutputFormat::Kind::kGrammar:
      return json::object{{"grammar", format.definition}};
    case OutputFormat::Kind::kStructuralTag:
      return json::object{{"structural_tag", format.definition}};
    case OutputFormat::Kind::kChoice:
      return json::object{{"choice", json::array(format.choices.begin(), format.choices.end())}};
  }
  return nullptr;
}

void read_prompt_scoring(const Field& body, bool can_list, SamplingParams& sampling) {
  const Field parameters = body["sampling_params"];
  sampling.prompt_logprob_start = parameters["prompt_logprob_start"].integer(0).value_or(0);
  const Field rows = parameters["prompt_logprob_token_ids"];
  for (const Field& row : rows.items(limits::kPromptLogprobIds)) {
    std::vector<int32_t>& ids = sampling.prompt_logprob_token_ids.emplace_back();
    for (const Field& id : row.required().items(limits::kTokenList))
      ids.push_back(*id.required().integer(-1));
  }
  if (!rows.items().empty() && (!can_list || body["stream"].boolean().value_or(false)))
    rows.refuse("left out of a stream, and of the output_mode derender");
}

}  // namespace

Call read_generate(const Field& body, const Context& context) {
  const Field parameters = body["sampling_params"];
  refuse_unsupported(parameters, {"chat_template"});
  const std::string_view mode = body["output_mode"].one_of({"tokens", "text", "derender"});
  const Field chat = body["parse_context"];
  if (mode == "derender" && !chat && context.has_parser)
    chat.refuse("that of /render, as the model's replies are parsed");
  Call call{read_parameters(parameters),
            mode == "derender" ? make_derender_writer(body, context)
                               : std::make_unique<GenerateWriter>(body, context, mode == "text")};
  GenerateRequest& request = call.request;
  std::vector<int32_t> prompt = body["token_ids"].required().token_ids();
  // `text` is all that the model wrote, so that mode has no parser.
  if (chat && mode != "text" && !prompt.empty()) {
    request.inputs.emplace_back(read_parse_context(chat));
    request.prompt_token_ids = std::move(prompt);
  } else {
    chat.object_text();
    request.inputs.emplace_back(std::move(prompt));
  }
  body["reasoning_ended"].boolean();  // the prompt's own end says it
  read_features(body["features"], request);
  read_prompt_scoring(body, mode != "derender", request.sampling);
  request.sampling.return_sampling_mask = context.sampling_masks && mode != "derender";
  request.finishes_with_token = true;
  request.n = parameters["n"].integer(1, limits::kChoices).value_or(1);
  request.sampling.max_tokens = parameters["max_tokens"].integer(0);
  request.sampling.logprobs = parameters["logprobs"].integer(-1);
  if (body["cache_salt"]) request.cache_salt = read_cache_salt(body);
  request.priority = body["priority"].integer().value_or(request.priority);
  return call;
}

json::object generate_request(const GenerateRequest& request, const SamplingParams& sampling,
                              std::span<const int32_t> prompt, const Context& context, bool streams) {
  json::object parameters{{"n", request.n},
                          {"max_tokens", *sampling.max_tokens},
                          {"min_tokens", sampling.min_tokens},
                          {"top_k", *sampling.top_k},
                          {"stop", json::array(sampling.stop.begin(), sampling.stop.end())},
                          {"stop_token_ids", id_array(sampling.stop_token_ids)},
                          {"ignore_eos", sampling.ignore_eos},
                          {"include_stop_str_in_output", sampling.include_stop_str_in_output},
                          {"skip_special_tokens", sampling.skip_special_tokens},
                          {"structured_outputs", structured_outputs(request.format)}};
  for (const auto& [key, value] :
       {std::pair{"temperature", sampling.temperature}, std::pair{"top_p", sampling.top_p},
        std::pair{"min_p", sampling.min_p}, std::pair{"presence_penalty", sampling.presence_penalty},
        std::pair{"frequency_penalty", sampling.frequency_penalty},
        std::pair{"repetition_penalty", sampling.repetition_penalty}}) {
    parameters[key] = shortest_double(*value);
  }
  if (!sampling.allowed_token_ids.empty())
    parameters["allowed_token_ids"] = id_array(sampling.allowed_token_ids);
  if (!sampling.logprob_token_ids.empty())
    parameters["logprob_token_ids"] = id_array(sampling.logprob_token_ids);
  if (!sampling.bad_words.empty())
    parameters["bad_words"] = json::array(sampling.bad_words.begin(), sampling.bad_words.end());
  if (request.use_beam_search)
    parameters.insert(
        {{"use_beam_search", true}, {"length_penalty", shortest_double(request.length_penalty)}});
  if (sampling.seed) parameters["seed"] = static_cast<int64_t>(*sampling.seed);
  if (sampling.logprobs) parameters["logprobs"] = *sampling.logprobs;
  if (sampling.prompt_logprobs) parameters["prompt_logprobs"] = *sampling.prompt_logprobs;
  if (const RepetitionDetection& detection = sampling.repetition; detection.max_pattern_size > 0) {
    parameters["repetition_detection"] = {{"max_pattern_size", detection.max_pattern_size},
                                          {"min_pattern_size", detection.min_pattern_size},
                                          {"min_count", detection.min_count}};
  }
  json::object& biases = parameters["logit_bias"].emplace_object();
  for (const auto& [token, bias] : sampling.logit_bias) biases[std::to_string(token)] = shortest_double(bias);
  json::object body{{"model", context.model},
                    {"token_ids", id_array(prompt)},
                    {"sampling_params", std::move(parameters)},
                    {"stream", streams},
                    {"priority", request.priority}};
  if (!request.cache_salt.empty()) body["cache_salt"] = request.cache_salt;
  return body;
}

}  // namespace sluice::api
