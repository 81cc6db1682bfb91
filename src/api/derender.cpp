#include "api/derender.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "api/chat_completions.h"
#include "api/choices_writer.h"
#include "api/chunks.h"
#include "api/completions.h"
#include "base/limits.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

constexpr size_t kMaxRepeatedBytes = size_t{16} << 20;

// One prompt's generate response or chunk, and what the caller says of that prompt.
struct Generated {
  Field response;
  Field prompt_token_ids;
  Field prompt_tokens;
};

std::optional<FinishReason> read_finish(const Field& field) {
  const std::string_view reason = field.one_of({"stop", "tool_calls", "length", "repetition", "abort"});
  if (reason.empty()) return std::nullopt;
  return reason == "length"       ? FinishReason::kLength
         : reason == "repetition" ? FinishReason::kRepetition
         : reason == "abort"      ? FinishReason::kCancelled
                                  : FinishReason::kStop;
}

// The tokens go on to the end of a stop string, and the text must not.
json::array stops_met(const std::vector<Generated>& all) {
  std::set<std::string_view> stops;
  for (const Generated& generated : all) {
    for (const Field& choice : generated.response["choices"].items(limits::kChoices)) {
      if (choice["stop_reason"].is_string() && choice["finish_reason"].text() != "repetition")
        stops.insert(choice["stop_reason"].text());
    }
  }
  return json::array(stops.begin(), stops.end());
}

// The reply is written by the writer of the original request, so it cannot differ from that request's own.
class Derendering {
 public:
  Derendering(const Field& original, bool is_chat, const Derenderer& model)
      : original_(original), is_chat_(is_chat), model_(model) {}

  json::object whole(const std::vector<Generated>& all, const Context& context);
  json::object chunk(const Generated& generated, const Field& state, const Context& context);

 private:
  std::vector<int32_t> read_tokens(const Field& field) const;
  TokenScore read_score(const Field& field) const;
  RequestOutput read_output(const Field& choice) const;
  json::value decoded(const Field& prompt_logprobs) const;
  void read_request(const std::vector<Generated>& all, bool streams, const Context& context);
  Derenderer::Prompt prompt_of(const Generated& generated, size_t index) const;

  Field original_;
  bool is_chat_;
  const Derenderer& model_;
  Call call_;
};

std::vector<int32_t> Derendering::read_tokens(const Field& field) const {
  if (field.is_array() && std::ssize(field.value().get_array()) > model_.max_model_len)
    field.refuse(fmt::format("within max_model_len, which is {}", model_.max_model_len));
  return field.token_ids();
}

TokenScore Derendering::read_score(const Field& field) const {
  const int32_t token = *field["token_id"].required().integer(0);
  return {token, *field["logprob"].required().number(-1e30, 1e30), field["rank"].integer().value_or(0),
          model_.bytes(token)};
}

RequestOutput Derendering::read_output(const Field& choice) const {
  RequestOutput output{.tokens = read_tokens(choice["token_ids"])};
  // A generate response lists the sampled token first, whether or not it is among the likeliest.
  const Field asked = original_[is_chat_ ? "top_logprobs" : "logprobs"];
  const int count =
      original_["logprobs"] && !original_["logprob_token_ids"] ? asked.integer(-1).value_or(0) : -1;
  const size_t limit = model_.max_logprobs < 0 ? SIZE_MAX : model_.max_logprobs + 1;
  for (const Field& entry : choice["logprobs"]["content"].items(output.tokens.size())) {
    ScoredPosition& position = output.scores.emplace_back(ScoredPosition{read_score(entry)});
    for (const Field& other : entry["top_logprobs"].items(original_["logprob_token_ids"] ? SIZE_MAX : limit))
      position.top.push_back(read_score(other));
    std::ranges::sort(position.top, {}, [](const TokenScore& of) { return std::pair(of.rank, of.token); });
    if (count >= 0 && std::ssize(position.top) > count) position.top.resize(count);
  }
  return output;
}

json::value Derendering::decoded(const Field& prompt_logprobs) const {
  json::array positions;
  for (const Field& position : prompt_logprobs.items(model_.max_model_len)) {
    position.object_text();
    json::value& entries = positions.emplace_back(position.value());
    if (!position) continue;
    for (auto& entry : entries.get_object()) {
      const std::string_view key = entry.key();
      int32_t token = -1;
      if (std::from_chars(key.begin(), key.end(), token).ptr != key.end() || token < 0)
        position.refuse("an object whose keys are token ids");
      if (!position[key].required()["decoded_token"])
        entry.value().get_object()["decoded_token"] = model_.bytes(token);
    }
  }
  return prompt_logprobs ? json::value(std::move(positions)) : nullptr;
}

// Without the original request the tokens are plain text, and none of them ends it.
void Derendering::read_request(const std::vector<Generated>& all, bool streams, const Context& context) {
  json::object fields;
  if (original_) {
    original_.object_text();
    fields = original_.value().get_object();
  } else {
    // Plain text would show the markers of reasoning and of calls.
    if (is_chat_ && context.has_parser) original_.required();
    fields = {{"ignore_eos", true}, {"prompt", ""}, {"stop", stops_met(all)}};
  }
  // A router need not keep the messages, since a reply depends only on how they end.
  if (is_chat_ && original_["messages"].items(limits::kMessages).empty())
    fields["messages"].emplace_array().push_back(json::object{{"role", "user"}});
  const bool has_logprobs = std::ranges::any_of(all, [](const Generated& generated) {
    return std::ranges::any_of(generated.response["choices"].items(limits::kChoices),
                               [](const Field& choice) { return static_cast<bool>(choice["logprobs"]); });
  });
  if (has_logprobs && !is_chat_ && original_["echo"].boolean().value_or(false))
    original_["echo"].refuse("false with logprobs");
  for (const char* key : {"logprobs", "top_logprobs", "prompt_logprobs", "stream_options"}) fields.erase(key);
  if (has_logprobs) {
    fields["logprobs"] = is_chat_ ? json::value(true) : json::value(0);
  } else {
    fields.erase("logprob_token_ids");
  }
  fields["stream"] = streams;
  const Field response = all.front().response;
  fields["request_id"] = response["request_id"].text();

  const json::value request = std::move(fields);
  call_ = (is_chat_ ? read_chat_completion : read_completion)(Field(request, original_.path()), context);
  for (const Generated& generated : all) generated.response["output_mode"].one_of({"tokens"});
  if (original_ && !streams && call_.request.inputs.size() != all.size())
    original_["prompt"].refuse(fmt::format("one for each of the {} generate responses", all.size()));
}

Derenderer::Prompt Derendering::prompt_of(const Generated& generated, size_t index) const {
  std::vector<int32_t> tokens =
      read_tokens(generated.prompt_token_ids.or_else(generated.response["prompt_token_ids"]));
  if (original_) return model_.prompt(call_.request, call_.request.inputs[index], std::move(tokens));
  return model_.prompt(call_.request, tokens, {});
}

int64_t prompt_count(const Generated& generated) {
  return generated.prompt_tokens.or_else(generated.response["usage"]["prompt_tokens"]).integer(0).value_or(0);
}

void set_usage(json::object& usage, int64_t prompt, int64_t completion, const Field& details) {
  usage["prompt_tokens"] = prompt;
  usage["completion_tokens"] = completion;
  usage["total_tokens"] = prompt + completion;
  usage.erase("prompt_tokens_details");
  if (!details.object_text().empty()) usage["prompt_tokens_details"] = details.value();
}

// A whole reply lists what was not measured too.
json::object with_null_metrics(const Field& given) {
  json::object metrics = given.value().get_object();
  for (const char* key : {"time_to_first_token_ms", "time_to_first_content_token_ms", "generation_time_ms",
                          "queue_time_ms", "mean_itl_ms", "tokens_per_second"})
    metrics.emplace(key, nullptr);
  if (given["speculative_decoding"].object_text().empty()) return metrics;
  for (const char* key : {"per_step_accepted", "per_step_drafted", "per_step_verified"})
    metrics["speculative_decoding"].get_object().emplace(key, nullptr);
  return metrics;
}

// Only the generating server knows which of the request's stops it met.
void keep_stop_reason(const Field& choice, json::object& written) {
  if (const Field reason = choice["stop_reason"])
    written["stop_reason"] = reason.is_string() ? reason.value() : json::value(*reason.integer(0));
}

json::object Derendering::whole(const std::vector<Generated>& all, const Context& context) {
  read_request(all, false, context);
  const size_t n = all.front().response["choices"].items().size();
  if (n == 0 || n * all.size() > limits::kChoices)
    all.front().response["choices"].refuse(fmt::format("1 to {} choices in all", limits::kChoices));
  std::vector<RenderedPrompt> prompts;
  std::vector<RequestOutput> outputs;
  std::vector<Field> sources;
  int64_t prompt_tokens = 0;
  size_t repeated_bytes = original_["echo"].boolean().value_or(false) ? to_json(original_.value()).size() : 0;
  for (const Generated& generated : all) {
    Derenderer::Prompt prompt = prompt_of(generated, prompts.size());
    const std::vector<Field> choices = generated.response["choices"].items();
    if (choices.size() != n) generated.response["choices"].refuse("as many as the first response has");
    if (!is_chat_)
      repeated_bytes +=
          prompt.rendered.tokens.size() + to_json(generated.response["prompt_logprobs"].value()).size();
    if (repeated_bytes * (n - 1) > kMaxRepeatedBytes)
      generated.response["choices"].refuse("fewer, as each repeats the prompt");
    for (const Field& choice : choices) {
      RequestOutput output = read_output(choice);
      if (output.tokens.empty()) choice["token_ids"].refuse("an array of at least one token id");
      output.choice = static_cast<int>(outputs.size());
      output.events = prompt.make_parser()(
          output.tokens, read_finish(choice["finish_reason"]).value_or(FinishReason::kStop));
      outputs.push_back(std::move(output));
      sources.push_back(choice);
    }
    prompts.push_back(std::move(prompt.rendered));
    prompt_tokens += prompt_count(generated);
  }

  Writer& writer = *call_.writer;
  writer.start(std::move(prompts), static_cast<int>(n));
  for (RequestOutput& output : outputs) writer.add(std::move(output));
  if (writer.failure()) throw RequestError("", writer.failure()->message);
  json::object reply = parse_object(writer.whole(), "the reply");
  for (size_t index = 0; index < sources.size(); ++index) {
    json::object& choice = reply["choices"].at(index).as_object();
    keep_stop_reason(sources[index], choice);
    if (!is_chat_) choice["prompt_logprobs"] = decoded(all[index / n].response["prompt_logprobs"]);
  }
  const Field first = all.front().response;
  if (is_chat_) reply["prompt_logprobs"] = decoded(first["prompt_logprobs"]);
  set_usage(reply["usage"].as_object(), prompt_tokens, writer.usage().output,
            all.size() == 1 ? first["usage"]["prompt_tokens_details"] : Field(json::value()));
  if (const Field transfer = first["kv_transfer_params"]; !transfer.object_text().empty())
    reply["kv_transfer_params"] = transfer.value();
  if (!first["metrics"].object_text().empty()) reply["metrics"] = with_null_metrics(first["metrics"]);
  return reply;
}

// The state is the choice's tokens so far. They are parsed again, and what that writes is left out.
json::object Derendering::chunk(const Generated& generated, const Field& state, const Context& context) {
  const Field response = generated.response;
  const std::vector<Field> choices = response["choices"].items(1);
  read_request({generated}, true, context);
  std::vector<int32_t> tokens = read_tokens(state["output_token_ids"]);
  const bool has_begun = state["role_sent"].boolean().value_or(false) || !tokens.empty();
  // Only a stream's first chunk has its prompt.
  const Generated known{response, generated.prompt_token_ids.or_else(state["prompt_token_ids"]),
                        generated.prompt_tokens};
  if (call_.request.inputs.size() != 1) original_["prompt"].refuse("the one that this chunk belongs to");
  Derenderer::Prompt prompt = prompt_of(known, 0);
  json::object next{{"prompt_token_ids", id_array(prompt.rendered.tokens)}};
  const Derenderer::Parser parse = prompt.make_parser();
  Writer& writer = *call_.writer;
  writer.start({std::move(prompt.rendered)}, 1);

  std::string events;
  RequestOutput earlier{.tokens = tokens};
  for (const int32_t token : tokens)
    earlier.scores.push_back({{.token = token, .bytes = model_.bytes(token)}});
  earlier.events = parse(tokens, choices.empty() ? std::optional(FinishReason::kStop) : std::nullopt);
  if (has_begun || choices.empty()) writer.add(std::move(earlier));
  writer.take_stream(events);
  // Of what the earlier tokens wrote, only the envelope is kept, in case the new ones write nothing.
  json::object chunk = joined_chunks(std::exchange(events, {}));
  for (const char* key : {"prompt_token_ids", "prompt_text"}) chunk.erase(key);
  chunk["choices"] = json::array();

  if (!choices.empty()) {
    const Field& choice = choices.front();
    RequestOutput output = read_output(choice);
    if (choice["logprobs"] && output.scores.size() != output.tokens.size())
      choice["logprobs"]["content"].refuse("one entry for each token");
    output.events = parse(output.tokens, read_finish(choice["finish_reason"]));
    tokens.insert(tokens.end(), output.tokens.begin(), output.tokens.end());
    writer.add(std::move(output));
    writer.take_stream(events);
    if (json::object written = joined_chunks(events); !written.empty()) chunk = std::move(written);
    // A token may have no text yet, such as part of a character.
    json::array& listed = chunk["choices"].as_array();
    if (listed.empty())
      listed.push_back(
          json::object{{"delta", json::object()}, {"logprobs", nullptr}, {"finish_reason", nullptr}});
    listed.front().as_object()["index"] = choice["index"].integer(0).value_or(0);
    if (original_["return_token_ids"].boolean().value_or(false))
      listed.front().as_object().emplace("token_ids", json::array());
    keep_stop_reason(choice, listed.front().as_object());
  }
  if (const Field usage = response["usage"]) {
    json::object& counts = chunk["usage"].emplace_object();
    set_usage(counts, prompt_count(generated), usage["completion_tokens"].integer(0).value_or(0),
              usage["prompt_tokens_details"]);
    // The state is one choice's, and the usage is that of all.
    if (choices.empty()) {
      counts["completion_tokens_details"] =
          call_.request.n > 1 ? json::value() : json::object{{"reasoning_tokens", writer.usage().reasoning}};
    }
  }
  if (!response["metrics"].object_text().empty()) chunk["metrics"] = response["metrics"].value();
  next.insert({{"output_token_ids", id_array(tokens)}, {"role_sent", has_begun || !choices.empty()}});
  return {{"chunk", std::move(chunk)}, {"stream_state", std::move(next)}};
}

// What a chunk's writer adds by the server's flags is already in the generate response.
Context without_additions(Context context) {
  context.force_usage = context.per_request_metrics = context.takes_images = false;
  context.derenders = true;
  return context;
}

json::object derender(const Field& body, const Context& context, const Derenderer& model, bool is_chat) {
  Derendering derendering(body[is_chat ? "chat_request" : "completion_request"], is_chat, model);
  const Field ids = body["prompt_token_ids"];
  const Field counts = body["prompt_tokens"];
  if (body["stream"].boolean().value_or(false)) {
    return derendering.chunk({body["generate_chunk"].required(), ids, counts}, body["stream_state"],
                             without_additions(context));
  }
  if (is_chat)
    return derendering.whole({{body["generate_response"].required(), ids, counts}},
                             without_additions(context));

  const std::vector<Field> responses = body["generate_responses"].items(limits::kChoices);
  if (responses.empty()) body["generate_responses"].refuse("an array of at least one response");
  const auto for_each = [&](const Field& list) {
    if (list && list.items(limits::kChoices).size() != responses.size()) list.refuse("one for each response");
    return list ? list.items() : std::vector(responses.size(), list);
  };
  const std::vector<Field> each_ids = for_each(ids);
  const std::vector<Field> each_count = for_each(counts);
  std::vector<Generated> all;
  all.reserve(responses.size());
  for (size_t index = 0; index < responses.size(); ++index)
    all.push_back({responses[index].required(), each_ids[index], each_count[index]});
  return derendering.whole(all, without_additions(context));
}

}  // namespace

json::object derender_chat(const Field& body, const Context& context, const Derenderer& model) {
  return derender(body, context, model, true);
}

json::object derender_completion(const Field& body, const Context& context, const Derenderer& model) {
  return derender(body, context, model, false);
}

}  // namespace sluice::api
