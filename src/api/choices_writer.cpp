#include "api/choices_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "api/parameters.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

const char* finish_reason(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return "stop";
    case FinishReason::kToolCalls:
      return "tool_calls";
    case FinishReason::kLength:
      return "length";
    case FinishReason::kRepetition:
      return "repetition";
    case FinishReason::kCancelled:
      return "abort";
    case FinishReason::kFailed:
      break;
  }
  return "error";
}

// A reply of tokens alone shows no calls, so it just stops.
void add_finish(const Choice& choice, std::string_view output_mode, json::object& members) {
  const Finished& finished = *choice.finished;
  const bool hides_calls = output_mode == "tokens" && finished.reason == FinishReason::kToolCalls;
  members["finish_reason"] = finish_reason(hides_calls ? FinishReason::kStop : finished.reason);
  json::value& stop_reason = members["stop_reason"];
  if (const auto* text = std::get_if<std::string>(&finished.stop_reason)) stop_reason = *text;
  if (const auto* token = std::get_if<int32_t>(&finished.stop_reason)) stop_reason = *token;
  if (finished.reason == FinishReason::kRepetition) stop_reason = "repetition_detected";
  note_reasoning_cut(choice, members);
}

json::object usage_object(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt},
          {"completion_tokens", usage.output},
          {"total_tokens", usage.prompt + usage.output},
          {"prompt_tokens_details",
           json::object{{"cached_tokens", usage.cached}, {"created_cache_tokens", usage.cache_creation}}},
          {"completion_tokens_details", json::object{{"reasoning_tokens", usage.reasoning}}}};
}

json::object chat_logprob(const TokenScore& score, TokenForm form) {
  json::value bytes;
  if (form != TokenForm::kIdWithoutBytes) {
    json::array& list = bytes.emplace_array();
    for (const char byte : score.bytes) list.emplace_back(static_cast<int>(static_cast<unsigned char>(byte)));
  }
  return {{"token", form == TokenForm::kText ? score.bytes : fmt::format("token_id:{}", score.token)},
          {"logprob", clamped_logprob(score.logprob)},
          {"bytes", std::move(bytes)}};
}

}  // namespace

ChoicesWriter::ChoicesWriter(const Field& body, const Context& context, const Names& names)
    : Writer(body["stream"].boolean().value_or(false)),
      wants_token_ids_(body["return_token_ids"].boolean().value_or(false)),
      wants_prompt_logprobs_(body["prompt_logprobs"]),
      tokens_as_ids_(body["return_tokens_as_token_ids"].boolean().value_or(context.tokens_as_ids)),
      lists_tokens_(!body["logprob_token_ids"].items().empty()),
      names_(names),
      id_(fmt::format("{}{}", names.id_prefix, reply_id(body, context))),
      model_(context.model),
      wants_metrics_(context.per_request_metrics),
      is_from_tokens_(context.derenders || !names.output_mode.empty()) {
  const Field options = body["stream_options"];
  final_usage_ = options["include_usage"].boolean().value_or(false) || context.force_usage;
  continuous_usage_ =
      options["continuous_usage_stats"].boolean().value_or(context.force_usage) && final_usage_;
  if (streams() && body["prompt_logprobs"].integer().value_or(0) != 0)
    body["prompt_logprobs"].refuse("left out of a stream");

  chunk_start_ = "data: " + to_json(envelope(names.chunk_object));
  chunk_start_.back() = ',';
  chunk_start_ += R"("choices":[{"index":)";
}

json::object ChoicesWriter::envelope(std::string_view object) const {
  json::object members{{names_.id_key, id_}, {"object", object}, {"created", created_}, {"model", model_}};
  if (!names_.output_mode.empty()) members["output_mode"] = names_.output_mode;
  return members;
}

// Logprobs are nearly all of a large reply. Writing them as they come keeps the end of it quick.
bool ChoicesWriter::consume_scores(const Choice& choice) {
  if (streams() || !wants_logprobs_ || failure()) return true;
  logprobs_.resize(choices().size());
  JsonColumns& columns = logprobs_[choice.index];
  if (columns.empty()) logprob_bytes_ += columns.append(first_logprobs(choice).as_object());
  logprob_bytes_ += columns.append(logprobs(choice, choice.scores).as_object());
  if (logprob_bytes_ > limits::kLogprobBytes) {
    abort({400,
           fmt::format("the reply's logprobs pass the limit of {} bytes; stream it, or ask for fewer",
                       limits::kLogprobBytes),
           "logprobs"});
  }
  return true;
}

std::string ChoicesWriter::whole() const {
  std::string text;
  for (const std::string& piece : pieces(logprobs_)) text += piece;
  return text;
}

std::vector<std::string> ChoicesWriter::pieces(std::vector<JsonColumns> logprobs) const {
  Pieces out;
  std::string head = to_json(envelope(names_.response_object));
  head.back() = ',';
  out.add(head + R"("choices":[)");
  for (const Choice& choice : choices()) {
    json::object members = full_choice(choice);
    members["token_ids"] = wants_token_ids_ ? json::value(id_array(choice.tokens)) : nullptr;
    add_finish(choice, names_.output_mode, members);
    out.add(fmt::format(R"({}{{"index":{})", choice.index > 0 ? "," : "", choice.index));
    for (const auto& member : members) {
      out.add(fmt::format(R"(,"{}":)", std::string_view(member.key())));
      if (member.key() == "logprobs" && choice.index < std::ssize(logprobs) &&
          !logprobs[choice.index].empty()) {
        logprobs[choice.index].move_to(out);
      } else {
        out.add(to_json(member.value()));
      }
    }
    out.add("}");
  }
  json::value reply = json::object();
  reply.get_object()["usage"] = usage_object(usage());
  reply.get_object()["metrics"] = wants_metrics_ ? request_metrics() : nullptr;
  for (const char* key : {"service_tier", "system_fingerprint"}) reply.get_object()[key] = nullptr;
  reply.get_object()["kv_transfer_params"] = kv_transfer_params;
  add_members(reply.get_object());
  std::string tail = to_json(reply);
  tail.front() = ',';
  out.add("]");
  out.add(std::move(tail));
  return out.take();
}

void ChoicesWriter::before_output(const Choice& choice, const RequestOutput& output) {
  counted_tokens_ = choice.tokens.size();
  unsent_tokens_ = output.tokens.size();
}

void ChoicesWriter::send_opening(const Choice& choice, std::string_view of_choice,
                                 std::string_view of_chunk) {
  counted_tokens_ = 0;
  begin_chunk(choice);
  stream_ += of_choice;
  end_chunk(choice, false, of_chunk);
}

void ChoicesWriter::begin_chunk(const Choice& choice) {
  stream_ += chunk_start_;
  stream_ += std::to_string(choice.index);
  stream_ += ',';
}

std::string ChoicesWriter::prompt_ids_member(const Choice& choice) const {
  if (!wants_token_ids_ || unsent_tokens_ == 0 || unsent_tokens_ != choice.tokens.size()) return {};
  return R"(,"prompt_token_ids":)" + to_json(id_array(prompt_of(choice).tokens));
}

void ChoicesWriter::end_chunk(const Choice& choice, bool last, std::string_view members) {
  const size_t count = std::exchange(unsent_tokens_, 0);
  if (wants_logprobs_ && count > 0) {
    stream_ += R"(,"logprobs":)";
    append_json(stream_, logprobs(choice, std::span(choice.scores).last(count)));
  } else {
    stream_ += R"(,"logprobs":null)";
  }
  if (wants_token_ids_) {
    stream_ += R"(,"token_ids":)";
    append_json(stream_, id_array(std::span(choice.tokens).last(count)));
  }
  if (last && choice.finished->reason != FinishReason::kFailed) {
    json::object finish;
    add_finish(choice, names_.output_mode, finish);
    stream_ += ',' + to_json(finish).substr(1) + ']';
  } else {
    stream_ += R"(,"finish_reason":null}])";
  }
  stream_ += members;
  if (continuous_usage_) {
    const size_t prompt = prompt_of(choice).tokens.size();
    stream_ += fmt::format(R"(,"usage":{{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{}}})",
                           prompt, counted_tokens_, prompt + counted_tokens_);
  }
  stream_ += "}\n\n";
}

void ChoicesWriter::on_end() {
  if (failure()) {
    send(error_body(Protocol::kOpenAi, *failure()));
  } else if (final_usage_) {
    json::object chunk = envelope(names_.chunk_object);
    chunk["choices"] = json::array();
    chunk["usage"] = usage_object(usage());
    if (wants_metrics_) chunk["metrics"] = request_metrics();
    send(std::move(chunk));
  }
  stream_ += "data: [DONE]\n\n";
}

json::array ChoicesWriter::prompt_logprobs(const Choice& choice) const {
  json::array positions;
  for (const ScoredPosition& position : choice.prompt.scores) {
    if (positions.size() <= prompt_logprob_start_) {
      positions.emplace_back(nullptr);
      continue;
    }
    json::object entries;
    const auto add = [&](const TokenScore& score) {
      entries[std::to_string(score.token)] = {
          {"logprob", clamped_logprob(score.logprob)}, {"rank", score.rank}, {"decoded_token", score.bytes}};
    };
    add(position.chosen);
    for (const TokenScore& score : position.top) add(score);
    positions.push_back(std::move(entries));
  }
  return positions;
}

// As in vLLM, the routes that take tokens give no bytes beside an id.
TokenForm ChoicesWriter::token_form() const {
  return !tokens_as_ids_ ? TokenForm::kText : is_from_tokens_ ? TokenForm::kIdWithoutBytes : TokenForm::kId;
}

double clamped_logprob(float logprob) {
  constexpr double kFloor = -9999;
  return logprob > kFloor ? shortest_double(logprob) : kFloor;
}

json::array chat_logprobs(std::span<const ScoredPosition> scores, TokenForm form, bool adds_chosen) {
  json::array entries;
  for (const ScoredPosition& position : scores) {
    json::array top;
    if (adds_chosen && std::ranges::count(position.top, position.chosen.token, &TokenScore::token) == 0)
      top.push_back(chat_logprob(position.chosen, form));
    for (const TokenScore& score : position.top) top.push_back(chat_logprob(score, form));
    json::object entry = chat_logprob(position.chosen, form);
    entry["top_logprobs"] = std::move(top);
    entries.push_back(std::move(entry));
  }
  return entries;
}

json::array id_array(std::span<const int32_t> tokens) { return json::array(tokens.begin(), tokens.end()); }

}  // namespace sluice::api
