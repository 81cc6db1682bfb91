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
  GuidedReply(const Language& language, ReplyPlan plan, const ReplyOptions& options);

  bool mask(std::span<uint32_t> allowed) override;
  bool mask_is_costly() const override { return closing_.empty() && constraint_.active(); }
  Verdict accept(Token token) override;
  std::vector<Event> take_events() override { return std::exchange(transcript_.events(), {}); }
  void finish(FinishReason reason, std::string error) override;
  const std::string& raw() const override { return raw_; }
  std::optional<Forced> forced() const override;
  bool may_stop() const override;

 private:
  bool in_reasoning() const {
    return transcript_.parser() != nullptr && transcript_.parser()->in_reasoning();
  }
  bool has_answer() const;
  bool mask_by_grammar(std::span<uint32_t> allowed);
  std::string_view visible_bytes(Token token);
  void take_in(Token token, std::string_view bytes);
  void apply(const Constraint::Step& step);
  void look_ahead();

  Language language_;
  ReplyPlan plan_;
  ReplyOptions options_;
  Transcript transcript_;
  Constraint constraint_;
  ReasoningLimit reasoning_;
  PatternCounter patterns_;
  text::Utf8Stream characters_;
  std::span<const Token> closing_;  // what is left to say of a forced closer
  std::string raw_;
  int generated_ = 0;
  bool stopped_ = false;
  Finished finished_;
};

GuidedReply::GuidedReply(const Language& language, ReplyPlan plan, const ReplyOptions& options)
    : language_(language),
      plan_(std::move(plan)),
      options_(options),
      transcript_(std::move(plan_.parser), plan_.prefill, plan_.end_markers, options, plan_.parallel_calls),
      constraint_(plan_.grammars),
      reasoning_(plan_.reasoning_budget, plan_.close_runaway_reasoning,
                 options.sampling.max_tokens.value_or(INT_MAX)),
      patterns_(options.sampling.repetition) {
  look_ahead();
  const bool must_hold = plan_.holds_answer && !constraint_.active() && !in_reasoning();
  if (must_hold && !language.dialect.is_harmony()) constraint_.begin_answer(plan_.prefill, false);
  if (must_hold && !constraint_.active() && !plan_.grammars.text_opener) constraint_.begin_answer({}, false);
}

bool GuidedReply::has_answer() const {
  return transcript_.parser() == nullptr || transcript_.parser()->has_answer() ||
         transcript_.finished_calls() > 0;
}

// A model that would stop inside its reasoning has not answered yet.
bool GuidedReply::may_stop() const {
  const bool answer_is_owed = plan_.holds_answer && !plan_.grammars.text_opener;
  return !in_reasoning() || has_answer() || !(plan_.close_runaway_reasoning || answer_is_owed);
}

// False if the grammar has been given up.
bool GuidedReply::mask_by_grammar(std::span<uint32_t> allowed) {
  std::ranges::fill(allowed, 0);
  const bool between_messages =
      language_.dialect.is_harmony() && has_answer() && raw_.ends_with(harmony::kEnd);
  std::string cause = "it allows no token";
  try {
    if (constraint_.allow(allowed) || between_messages) set_bits(allowed, language_.markers.stops, true);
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
  const MarkerTokens& markers = language_.markers;
  if (!closing_.empty()) {
    std::ranges::fill(allowed, 0);
    set_bits(allowed, closing_.first(1), true);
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

Verdict GuidedReply::accept(Token token) {
  if (stopped_) return Verdict::kStop;
  ++generated_;
  raw_ += language_.tokenizer.bytes(token);
  transcript_.heed_stop_strings(generated_ > options_.sampling.min_tokens);

  const bool is_eos = !options_.sampling.ignore_eos && (contains(language_.markers.stops, token) ||
                                                        contains(options_.model_stop_tokens, token));
  if (is_eos || contains(options_.sampling.stop_token_ids, token)) {
    if (!is_eos) finished_.stop_reason = token;
    if (options_.sampling.include_stop_str_in_output && !constraint_.active())
      transcript_.parse(visible_bytes(token));
    stopped_ = true;
    return Verdict::kStop;
  }

  if (in_reasoning()) reasoning_.count(token);
  closing_ = !closing_.empty() && closing_[0] == token ? closing_.subspan(1) : std::span<const Token>();
  take_in(token, visible_bytes(token));
  stopped_ |= transcript_.ended();
  if (!stopped_ && patterns_.repeats_with(token) && generated_ >= options_.sampling.min_tokens) {
    finished_.reason = FinishReason::kRepetition;
    finished_.stop_reason = "repetition_detected";
    stopped_ = true;
  }
  if (stopped_) return Verdict::kStop;
  look_ahead();
  return Verdict::kGoOn;
}

std::string_view GuidedReply::visible_bytes(Token token) {
  if (options_.sampling.skip_special_tokens && language_.tokenizer.is_special(token)) {
    const bool is_read = transcript_.parser() != nullptr || constraint_.active();
    if (!is_read || !contains(language_.markers.parsed_specials, token)) return {};
  }
  std::string_view bytes = language_.tokenizer.bytes(token);
  if (std::exchange(plan_.drops_first_space, false) && !constraint_.active() && bytes.starts_with(' '))
    bytes.remove_prefix(1);
  return bytes;
}

void GuidedReply::take_in(Token token, std::string_view bytes) {
  std::string ignored;
  characters_.push(bytes, ignored);
  if (constraint_.active()) return apply(constraint_.accept(token, bytes));
  if (!plan_.grammars.format || !in_reasoning() || language_.dialect.is_harmony())
    return transcript_.parse(bytes);
  // A token may reach past the closer, and the format must begin cleanly.
  for (size_t i = 0; i < bytes.size() && in_reasoning(); ++i) transcript_.parse(bytes.substr(i, 1));
}

void GuidedReply::apply(const Constraint::Step& step) {
  // An end marker that a grammar lets through is inside a string.
  transcript_.heed_end_markers(!constraint_.active());
  if (!step.to_parse.empty()) transcript_.parse(step.to_parse);
  if (!step.formatted.empty()) transcript_.add_text(step.formatted);
  transcript_.heed_end_markers(true);
  // Nothing else could come but a stop token, which is not worth a step of the model.
  stopped_ |= step.ends_format || (step.ends_calls && plan_.calls_end_turn);
}

// Decides what the next token is held to.
void GuidedReply::look_ahead() {
  if (!closing_.empty()) return;
  const std::optional<Opening> opening = transcript_.take_opening();
  if (constraint_.active()) return;
  if (opening && opening->kind == Opening::Kind::kCall) {
    constraint_.begin_call(opening->prefix);
  } else if (opening && plan_.holds_answer) {
    const bool is_harmony = language_.dialect.is_harmony();
    const bool may_reason = plan_.may_open_reasoning && reasoning_.cut() == ReasoningCut::kNone &&
                            (is_harmony || reasoning_.tokens() == 0);
    constraint_.begin_answer(is_harmony ? opening->prefix : "", may_reason);
  } else if (in_reasoning() && !characters_.inside_character() &&
             reasoning_.reason_to_close(generated_) != ReasoningCut::kNone) {
    closing_ = language_.markers.reasoning_closer;
  }
}

std::optional<Reply::Forced> GuidedReply::forced() const {
  const Dialect& dialect = language_.dialect;
  if (!closing_.empty()) {
    Forced closer{.marker = dialect.reasoning.close[0], .inserted = true};
    for (const Token token : closing_) closer.text += language_.tokenizer.bytes(token);
    return closer;
  }
  if (!constraint_.awaits_call() || dialect.forms.empty()) return std::nullopt;
  const std::string opener(dialect.forms[0].trigger());
  return Forced{.text = opener, .marker = opener};
}

void GuidedReply::finish(FinishReason reason, std::string error) {
  const bool repeated = finished_.reason == FinishReason::kRepetition;
  const bool ended_turn =
      !repeated && (reason == FinishReason::kStop || (stopped_ && reason == FinishReason::kLength));
  apply(constraint_.finish());
  transcript_.finish(!ended_turn);
  if (transcript_.stop_string()) finished_.stop_reason = *transcript_.stop_string();
  if (ended_turn || (reason == FinishReason::kLength && transcript_.stop_string())) {
    finished_.reason = transcript_.finished_calls() > 0 ? FinishReason::kToolCalls : FinishReason::kStop;
  } else if (!repeated) {
    finished_.reason = reason;
  }
  finished_.reasoning_cut = reasoning_.cut();
  finished_.reasoning_tokens = reasoning_.tokens();
  finished_.recovered_calls = transcript_.recovered_calls();
  finished_.error = std::move(error);
  transcript_.events().emplace_back(std::move(finished_));
}

}  // namespace

std::shared_ptr<Reply> make_reply(const Language& language, ReplyPlan plan, const ReplyOptions& options) {
  return std::make_shared<GuidedReply>(language, std::move(plan), options);
}

}  // namespace sluice::chat
