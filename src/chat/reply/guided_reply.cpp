#include "chat/reply/guided_reply.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "chat/dialects/harmony.h"

namespace sluice::chat {
namespace {

bool contains(std::span<const Token> tokens, Token token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

void set_bits(std::span<uint32_t> mask, std::span<const Token> tokens, bool allowed) {
  for (const Token token : tokens) {
    if (token < 0 || static_cast<size_t>(token) / 32 >= mask.size()) continue;
    const uint32_t bit = 1U << (token % 32);
    mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
  }
}

class GuidedReply final : public Reply {
 public:
  GuidedReply(const ReplyContext& context, ReplyPlan plan, const ReplyOptions& options);

  bool mask(std::span<uint32_t> allowed) override;
  bool mask_is_costly() const override { return forced_closer_.empty() && constraint_.active(); }
  size_t validate(std::span<const Token> draft) const override;
  Verdict accept(Token token) override;
  std::vector<Event> take_events() override { return std::exchange(detokenizer_.events(), {}); }
  void finish(FinishReason reason, std::string error) override;
  const std::string& raw() const override { return raw_; }
  std::optional<Forced> forced() const override;
  bool may_stop() const override;
  bool has_stopped() const override { return stopped_; }

 private:
  bool in_reasoning() const {
    return detokenizer_.parser() != nullptr && detokenizer_.parser()->in_reasoning();
  }
  bool has_answer() const;
  bool mask_by_grammar(std::span<uint32_t> allowed);
  bool is_in_a_stop_string(Token token) const;
  std::string_view visible_bytes(Token token);
  void consume(Token token, std::string_view bytes);
  void apply(const GrammarConstraint::Step& step);
  void update_constraints();

  ReplyContext context_;
  ReplyPlan plan_;
  ReplyOptions options_;
  Detokenizer detokenizer_;
  GrammarConstraint constraint_;
  ReasoningLimit reasoning_;
  RepetitionDetector repetition_;
  text::Utf8Stream characters_;
  std::span<const Token> forced_closer_;  // the remaining tokens that force-close reasoning
  std::string raw_;
  int generated_ = 0;
  bool stopped_ = false;
  Finished finished_;
};

GuidedReply::GuidedReply(const ReplyContext& context, ReplyPlan plan, const ReplyOptions& options)
    : context_(context),
      plan_(std::move(plan)),
      options_(options),
      detokenizer_(std::move(plan_.parser), plan_.prefill, plan_.end_markers, options, plan_.parallel_calls),
      constraint_(plan_.grammars),
      reasoning_(plan_.reasoning_budget, plan_.close_runaway_reasoning,
                 options.sampling.max_tokens.value_or(INT_MAX)),
      repetition_(options.sampling.repetition) {
  update_constraints();
  const bool must_constrain = plan_.constrains_answer && !constraint_.active() && !in_reasoning();
  if (must_constrain && !context.dialect.is_harmony()) constraint_.begin_answer(plan_.prefill, false);
  if (must_constrain && !constraint_.active() && !plan_.grammars.text_opener)
    constraint_.begin_answer({}, false);
}

bool GuidedReply::has_answer() const {
  return detokenizer_.parser() == nullptr || detokenizer_.parser()->has_answer() ||
         detokenizer_.finished_calls() > 0;
}

// A stop token inside reasoning is banned while no answer has been given.
bool GuidedReply::may_stop() const {
  const bool answer_required = plan_.constrains_answer && !plan_.grammars.text_opener;
  return !in_reasoning() || has_answer() || !(plan_.close_runaway_reasoning || answer_required);
}

// Returns false if the grammar was dropped, which leaves the rest of the tool call unconstrained.
bool GuidedReply::mask_by_grammar(std::span<uint32_t> allowed) {
  std::ranges::fill(allowed, 0);
  const bool between_messages =
      context_.dialect.is_harmony() && has_answer() && raw_.ends_with(harmony::kEnd);
  std::string cause = "it allows no token";
  try {
    if (constraint_.fill_bitmask(allowed) || between_messages)
      set_bits(allowed, context_.markers.stops, true);
    if (std::ranges::any_of(allowed, [](uint32_t word) { return word != 0; })) return true;
  } catch (const std::runtime_error& error) {
    const std::string_view words = error.what();
    cause = "it leads nowhere, or passed the limit on the cost of one step (" +
            text::to_valid_utf8(words.substr(0, std::min<size_t>(words.find('\n'), 200))) + ")";
  }
  if (!plan_.has_strict_tools && constraint_.release_call()) return false;
  finished_.grammar_failed = true;
  throw std::runtime_error("the grammar cannot go on after " + std::to_string(generated_) +
                           " tokens: " + cause);
}

bool GuidedReply::mask(std::span<uint32_t> allowed) {
  const MarkerTokens& markers = context_.markers;
  if (!forced_closer_.empty()) {
    std::ranges::fill(allowed, 0);
    set_bits(allowed, forced_closer_.first(1), true);
    return true;
  }
  if (constraint_.active() && mask_by_grammar(allowed)) return true;
  const bool bans_opener = markers.reasoning_opener && reasoning_.cut() != ReasoningCut::kNone;
  if (may_stop() && !bans_opener && !(plan_.bans_calls && !markers.call_openers.empty())) return false;
  std::ranges::fill(allowed, ~0U);
  if (!may_stop()) set_bits(allowed, markers.stops, false);
  if (bans_opener) set_bits(allowed, {&*markers.reasoning_opener, 1}, false);
  if (plan_.bans_calls) set_bits(allowed, markers.call_openers, false);
  return true;
}

size_t GuidedReply::validate(std::span<const Token> draft) const {
  if (forced_closer_.empty()) return constraint_.validate(draft);
  const auto [in_draft, in_closer] = std::ranges::mismatch(draft, forced_closer_);
  return in_closer == forced_closer_.end() ? draft.size() : in_draft - draft.begin();
}

Verdict GuidedReply::accept(Token token) {
  if (stopped_) return Verdict::kStop;
  ++generated_;
  raw_ += context_.tokenizer.bytes(token);
  detokenizer_.enable_stop_strings(generated_ > options_.sampling.min_tokens);

  const bool ends_infill = generated_ > options_.sampling.min_tokens && contains(plan_.infill_ends, token);
  const bool is_eos =
      !options_.sampling.ignore_eos &&
      (ends_infill || contains(context_.markers.stops, token) || contains(options_.model_stop_tokens, token));
  if (is_eos || contains(options_.sampling.stop_token_ids, token)) {
    if (!is_eos) finished_.stop_reason = token;
    if (options_.sampling.include_stop_str_in_output && !constraint_.active())
      detokenizer_.parse(visible_bytes(token));
    stopped_ = true;
    return Verdict::kStop;
  }

  if (in_reasoning()) reasoning_.count(token);
  forced_closer_ = !forced_closer_.empty() && forced_closer_[0] == token ? forced_closer_.subspan(1)
                                                                         : std::span<const Token>();
  consume(token, visible_bytes(token));
  stopped_ |= detokenizer_.ended();
  if (!stopped_ && repetition_.repeats_with(token) && generated_ >= options_.sampling.min_tokens) {
    finished_.reason = FinishReason::kRepetition;
    finished_.stop_reason = "repetition_detected";
    stopped_ = true;
  }
  if (stopped_) return Verdict::kStop;
  update_constraints();
  return Verdict::kGoOn;
}

// Stop strings apply to the answer's text only.
bool GuidedReply::is_in_a_stop_string(Token token) const {
  const Parser* parser = detokenizer_.parser();
  if (constraint_.active() || (parser != nullptr && (parser->in_reasoning() || parser->in_call())))
    return false;
  const std::string_view bytes = context_.tokenizer.bytes(token);
  return !bytes.empty() && std::ranges::any_of(options_.sampling.stop, [&](const std::string& stop) {
    return stop.find(bytes) != std::string::npos;
  });
}

std::string_view GuidedReply::visible_bytes(Token token) {
  if (options_.sampling.skip_special_tokens && context_.tokenizer.is_special(token)) {
    const bool is_read = detokenizer_.parser() != nullptr || constraint_.active();
    if (!is_read || !contains(context_.markers.parsed_specials, token)) {
      if (!is_in_a_stop_string(token)) return {};
      detokenizer_.hide_next(context_.tokenizer.bytes(token));
    }
  }
  std::string_view bytes = context_.tokenizer.bytes(token);
  if (std::exchange(plan_.drops_first_space, false) && !constraint_.active() && bytes.starts_with(' '))
    bytes.remove_prefix(1);
  return bytes;
}

void GuidedReply::consume(Token token, std::string_view bytes) {
  std::string ignored;
  characters_.push(bytes, ignored);
  if (constraint_.active()) return apply(constraint_.accept(token, bytes));
  if (!plan_.grammars.format || !in_reasoning() || context_.dialect.is_harmony())
    return detokenizer_.parse(bytes);
  // A token may extend past the reasoning closer. Drop the excess, so that structured output starts cleanly.
  for (size_t i = 0; i < bytes.size() && in_reasoning(); ++i) detokenizer_.parse(bytes.substr(i, 1));
}

void GuidedReply::apply(const GrammarConstraint::Step& step) {
  // An end marker that the grammar accepted is string content, and must not end the turn.
  detokenizer_.enable_end_markers(!constraint_.active());
  if (!step.to_parse.empty()) detokenizer_.parse(step.to_parse);
  if (!step.formatted.empty()) detokenizer_.add_text(step.formatted);
  detokenizer_.enable_end_markers(true);
  // Only a stop token could follow, so stop now and save a forward pass.
  stopped_ |= step.ends_format || (step.ends_calls && plan_.calls_end_turn);
}

// Starts a grammar, or starts force-closing reasoning, if the next token calls for it.
void GuidedReply::update_constraints() {
  if (!forced_closer_.empty()) return;
  const std::optional<GrammarTrigger> grammar_trigger = detokenizer_.take_grammar_trigger();
  if (constraint_.active()) return;
  if (grammar_trigger && grammar_trigger->kind == GrammarTrigger::Kind::kCall) {
    constraint_.begin_call(grammar_trigger->prefix);
  } else if (grammar_trigger && plan_.constrains_answer) {
    const bool is_harmony = context_.dialect.is_harmony();
    const bool may_reason = plan_.may_open_reasoning && reasoning_.cut() == ReasoningCut::kNone &&
                            (is_harmony || reasoning_.tokens() == 0);
    constraint_.begin_answer(is_harmony ? grammar_trigger->prefix : "", may_reason);
  } else if (in_reasoning() && !characters_.inside_character() &&
             reasoning_.reason_to_close(generated_) != ReasoningCut::kNone) {
    forced_closer_ = context_.markers.reasoning_closer;
  }
}

std::optional<Reply::Forced> GuidedReply::forced() const {
  const Dialect& dialect = context_.dialect;
  if (!forced_closer_.empty()) {
    Forced closer{.marker = dialect.reasoning.close[0], .inserted = true};
    for (const Token token : forced_closer_) closer.text += context_.tokenizer.bytes(token);
    return closer;
  }
  if (!constraint_.awaits_call() || dialect.call_formats.empty()) return std::nullopt;
  const std::string opener(dialect.call_formats[0].trigger());
  return Forced{.text = opener, .marker = opener};
}

void GuidedReply::finish(FinishReason reason, std::string error) {
  const bool repeated = finished_.reason == FinishReason::kRepetition;
  const bool ended_turn =
      !repeated && (reason == FinishReason::kStop || (stopped_ && reason == FinishReason::kLength));
  apply(constraint_.finish());
  detokenizer_.finish(!ended_turn);
  if (detokenizer_.stop_string()) finished_.stop_reason = *detokenizer_.stop_string();
  if (ended_turn || (reason == FinishReason::kLength && detokenizer_.stop_string())) {
    finished_.reason = detokenizer_.finished_calls() > 0 ? FinishReason::kToolCalls : FinishReason::kStop;
  } else if (!repeated) {
    finished_.reason = reason;
  }
  finished_.reasoning_cut = reasoning_.cut();
  finished_.reasoning_tokens = reasoning_.tokens();
  finished_.recovered_calls = detokenizer_.recovered_calls();
  finished_.error = std::move(error);
  detokenizer_.events().emplace_back(std::move(finished_));
}

}  // namespace

std::shared_ptr<Reply> make_reply(const ReplyContext& context, ReplyPlan plan, const ReplyOptions& options) {
  return std::make_shared<GuidedReply>(context, std::move(plan), options);
}

}  // namespace sluice::chat
