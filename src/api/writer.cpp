#include "api/writer.h"

#include <fmt/core.h>

#include <chrono>
#include <random>

namespace sluice::api {

std::string Choice::joined(Block::Kind kind) const {
  std::string text;
  for (const Block& block : blocks) {
    if (block.kind == kind) text += block.text;
  }
  return text;
}

void Writer::start(std::vector<RenderedPrompt> prompts, int n) {
  prompts_ = std::move(prompts);
  n_ = n;
  for (const RenderedPrompt& prompt : prompts_) usage_.prompt += std::ssize(prompt.tokens);
  open_choices_ = prompts_.size() * n;
  choices_.resize(open_choices_);
  for (size_t index = 0; index < choices_.size(); ++index) choices_[index].index = static_cast<int>(index);
  if (streams_) on_start();
}

void Writer::add(RequestOutput output) {
  if (finished()) return;
  Choice& choice = choices_.at(output.choice);
  if (output.prompt) {
    choice.prompt = std::move(*output.prompt);
    if (choice.index % n_ == 0) {
      usage_.cached += choice.prompt.cached_tokens;
      usage_.cache_creation += choice.prompt.cache_creation_tokens;
    }
  }
  if (output.transcript) choice.transcript = std::move(*output.transcript);
  if (output.metrics) choice.metrics = output.metrics;
  if (aligner_) aligner_->add(output.scores);
  has_begun_ = true;
  usage_.prompt += output.further_prompt_tokens;
  usage_.output += std::ssize(output.tokens);
  choice.tokens.insert(choice.tokens.end(), output.tokens.begin(), output.tokens.end());
  choice.scores.insert(choice.scores.end(), output.scores.begin(), output.scores.end());

  if (streams_) before_output(choice, output);
  for (Event& event : output.events) apply(choice, event);
  if (streams_) after_output(choice);
  if (streams_ && finished()) on_end();
  if (consume_scores(choice)) choice.scores.clear();
}

void Writer::abort(Failure failure) {
  failure_ = std::move(failure);
  for (size_t index = 0; index < choices_.size(); ++index) {
    if (choices_[index].finished) continue;
    RequestOutput output{.events = {Finished{FinishReason::kFailed}}};
    output.choice = static_cast<int>(index);
    add(std::move(output));
  }
}

void Writer::apply(Choice& choice, Event& event) {
  if (const auto* text = std::get_if<TextDelta>(&event)) {
    add_text(choice, Block::Kind::kText, text->text);
  } else if (const auto* reasoning = std::get_if<ReasoningDelta>(&event)) {
    add_text(choice, Block::Kind::kReasoning, reasoning->text);
  } else if (auto* call = std::get_if<CallStart>(&event)) {
    open(choice, {Block::Kind::kCall, {}, std::move(call->id), std::move(call->name), choice.calls++});
  } else if (const auto* arguments = std::get_if<CallArguments>(&event)) {
    add_arguments(choice, arguments->text);
  } else if (auto* end = std::get_if<CallEnd>(&event)) {
    if (end->result) choice.blocks.back().result = std::move(end->result);
    if (aligner_) aligner_->skip();
    close(choice, true);
  } else {
    choice.finished = std::move(std::get<Finished>(event));
    close(choice);
    usage_.reasoning += choice.finished->reasoning_tokens;
    if (choice.finished->reason == FinishReason::kFailed && !failure_)
      failure_ = Failure{choice.finished->grammar_failed ? 400 : 500, choice.finished->error};
    --open_choices_;
  }
}

void Writer::open(Choice& choice, Block block) {
  close(choice);
  choice.blocks.push_back(std::move(block));
  choice.block_open = true;
  if (streams_) on_open(choice);
}

void Writer::extend(Choice& choice, std::string_view text) {
  if (text.empty()) return;
  choice.blocks.back().text += text;
  if (streams_) on_delta(choice, text);
}

void Writer::add_text(Choice& choice, Block::Kind kind, std::string_view text) {
  const ScoreAligner::Range tokens = aligner_ ? aligner_->take(text) : ScoreAligner::Range();
  if (kind == Block::Kind::kReasoning && drops_reasoning_) return;
  if (!choice.block_open || choice.blocks.back().kind != kind) open(choice, {kind});
  for (size_t token = tokens.first; token < tokens.end; ++token) choice.blocks.back().scores.push_back(token);
  extend(choice, text);
}

// Some clients run a tool call as soon as its arguments parse. A trailing brace is therefore held back until
// more arguments or the call's end arrive.
void Writer::add_arguments(Choice& choice, std::string_view text) {
  std::string piece = std::move(choice.held_arguments);
  piece += text;
  const size_t last = piece.find_last_not_of(" \t\r\n");
  const size_t kept = last != std::string::npos && piece[last] == '}' ? last : piece.size();
  choice.held_arguments = piece.substr(kept);
  piece.resize(kept);
  extend(choice, piece);
}

void Writer::close(Choice& choice, bool call_ended) {
  if (!choice.block_open) return;
  Block& block = choice.blocks.back();
  if (block.kind == Block::Kind::kCall) {
    block.truncated = !call_ended;
    if (call_ended) extend(choice, choice.held_arguments);
    choice.held_arguments.clear();
    // Clients treat empty arguments as {}, which would make a truncated call runnable.
    if (block.text.empty()) extend(choice, call_ended ? "{}" : "{");
  }
  choice.block_open = false;
  if (streams_) on_close(choice);
}

json::value Writer::request_metrics() const {
  if (choices_.size() != 1 || !choices_.front().metrics) return nullptr;
  const RequestMetrics& times = *choices_.front().metrics;
  const auto tokens = static_cast<double>(choices_.front().tokens.size());
  const double busy = times.prefill_time + times.decode_time;
  const json::object all{
      {"time_to_first_token_ms", 1000 * times.prefill_time},
      {"time_to_first_content_token_ms",
       streams_ && times.first_content_time ? json::value(1000 * *times.first_content_time) : nullptr},
      {"generation_time_ms", 1000 * times.decode_time},
      {"queue_time_ms", 1000 * times.queue_time},
      {"mean_itl_ms", tokens > 1 ? json::value(1000 * times.decode_time / (tokens - 1)) : nullptr},
      {"tokens_per_second", busy > 0 ? json::value(tokens / busy) : nullptr}};
  // As in vLLM, a stream leaves out what is unknown.
  json::object shown;
  for (const auto& member : all) {
    if (!streams_ || !member.value().is_null()) shown.insert(member);
  }
  return shown;
}

void Writer::take_stream(std::string& out) {
  out += stream_;
  stream_.clear();
}

void Writer::send(const json::value& data) {
  stream_ += "data: ";
  append_json(stream_, data);
  stream_ += "\n\n";
}

void Writer::send_event(const json::object& data) {
  stream_ += "event: ";
  stream_ += std::string_view(data.at("type").as_string());
  stream_ += '\n';
  send(data);
}

std::string random_id() {
  thread_local std::random_device device;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", device(), device(), device(), device());
}

int64_t unix_seconds() { return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()); }

void note_reasoning_cut(const Choice& choice, json::object& reply) {
  const ReasoningCut cut = choice.finished ? choice.finished->reasoning_cut : ReasoningCut::kNone;
  if (cut == ReasoningCut::kNone) return;
  reply["reasoning_cut"] = cut == ReasoningCut::kBudget ? "budget"
                           : cut == ReasoningCut::kLoop ? "loop"
                                                        : "room";
}

}  // namespace sluice::api
