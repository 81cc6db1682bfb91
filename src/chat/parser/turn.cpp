// Reads a turn of any dialect but Harmony: text and reasoning, with calls among them.
#include <algorithm>
#include <bitset>
#include <cctype>

#include "chat/parser/calls.h"
#include "chat/parser/markdown.h"
#include "chat/parser/reading.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

class TurnReader {
 public:
  explicit TurnReader(Reading& reading);

  Task run();

 private:
  Task marker();
  Task open_reasoning();
  Task close_reasoning();
  Task calls();
  Task leftover();
  template <typename Markers>
  Task take_any(const Markers& markers);

  std::optional<Trust> trust_here(const CallForm& form) const;
  bool at_answer_start() const { return !reading_.in_reasoning && !reading_.output.has_answer(); }
  void begin_block();

  Reading& reading_;
  Input& input_;
  const Dialect& dialect_;
  std::bitset<256> first_bytes_;
  std::vector<std::string_view> never_text_;
  std::vector<std::string_view> call_closers_;
  Markdown markdown_;
  bool answer_is_wrapped_ = false;
};

TurnReader::TurnReader(Reading& reading)
    : reading_(reading), input_(reading.input), dialect_(reading.dialect) {
  never_text_ = dialect_.noise;
  for (const std::string_view marker : dialect_.markers()) {
    const std::string_view part = first_part(marker);
    if (part.empty()) continue;
    first_bytes_.set(static_cast<unsigned char>(part[0]));
    const bool is_stop = std::ranges::count(dialect_.stops, part) > 0;
    if (is_private(part) && part.ends_with('>') && !is_stop) never_text_.push_back(part);
  }
  for (const CallForm& form : dialect_.forms) {
    first_bytes_.set(static_cast<unsigned char>(form.trigger()[0]));
    for (const std::string_view closer : {trim(form.close), trim(form.section_close), form.tags.end}) {
      if (closer.starts_with('<')) call_closers_.push_back(closer);
    }
  }
}

Task TurnReader::run() {
  if (reading_.in_reasoning) {
    reading_.output.marker();
  } else {
    reading_.opening = Opening{};
  }
  for (int byte = co_await input_.peek(); byte != Input::kEnd; byte = co_await input_.peek()) {
    if (first_bytes_[byte] && co_await marker()) continue;
    markdown_.add(static_cast<char>(byte));
    reading_.pass(reading_.in_reasoning ? Channel::kReasoning : Channel::kAnswer, static_cast<char>(byte));
  }
  co_return true;
}

Task TurnReader::marker() {
  if (co_await open_reasoning()) co_return true;
  if (co_await close_reasoning()) co_return true;
  if (co_await calls()) co_return true;
  co_return co_await leftover();
}

void TurnReader::begin_block() {
  markdown_ = {};
  reading_.output.marker();
}

Task TurnReader::open_reasoning() {
  for (const std::string& opener : dialect_.reasoning.open) {
    const bool is_phrase = std::isalpha(static_cast<unsigned char>(opener[0])) != 0;
    if (is_phrase ? !at_answer_start() : markdown_.quoting() && !is_private(opener)) continue;
    if (!co_await input_.at(opener)) continue;
    input_.advance(opener.size());
    begin_block();
    reading_.in_reasoning = true;
    reading_.opening.reset();
    const std::string& label = dialect_.reasoning.label;
    input_.take_met_end();
    if (!label.empty() && co_await input_.at(label)) {
      if (std::isalnum(co_await input_.peek(label.size())) == 0) input_.advance(label.size());
    } else if (input_.take_met_end()) {
      co_await input_.skip_rest();
    }
    co_return true;
  }
  co_return false;
}

Task TurnReader::close_reasoning() {
  for (const std::string& closer : dialect_.reasoning.close) {
    const bool is_phrase = std::isalpha(static_cast<unsigned char>(closer[0])) != 0;
    if (!reading_.in_reasoning && (is_phrase || (markdown_.quoting() && !is_private(closer)))) continue;
    if (!co_await input_.at(closer)) continue;
    // Reasoning may leave a fence open, so only backticks on both sides make its closer a quotation.
    if (markdown_.last() == '`' && markdown_.quoting() && !is_private(closer)) {
      if (co_await input_.at("`", closer.size())) continue;
    }
    input_.advance(closer.size());
    if (reading_.in_reasoning) {
      begin_block();
      reading_.in_reasoning = false;
      reading_.opening = Opening{Opening::Kind::kAnswer, "", input_.position()};
    } else {
      reading_.output.marker();
    }
    co_return true;
  }
  co_return false;
}

// Nothing if a call of this form cannot begin here.
std::optional<Trust> TurnReader::trust_here(const CallForm& form) const {
  const bool cannot_be_text = form.trust == Trust::kMarked && is_private(form.trigger());
  if (form.place == Place::kAnswerStart && !at_answer_start()) return std::nullopt;
  if (form.place == Place::kLineStart && !markdown_.at_line_start()) return std::nullopt;
  if (markdown_.quoting() && !cannot_be_text) return std::nullopt;
  if (reading_.in_reasoning && (!dialect_.calls_end_reasoning || form.trust != Trust::kMarked))
    return std::nullopt;
  if (cannot_be_text) return form.trust;
  if (reading_.tools.empty() && !(reading_.hide_calls && form.trust == Trust::kMarked)) return std::nullopt;
  const bool in_doubt = reading_.in_reasoning || markdown_.inside_sentence();
  return in_doubt ? std::max(form.trust, Trust::kUnmarked) : form.trust;
}

Task TurnReader::calls() {
  for (const CallForm& form : dialect_.forms) {
    std::optional<Trust> trust = trust_here(form);
    if (!trust || !input_.can_afford_guess()) continue;
    input_.take_met_end();
    if (!co_await input_.at(form.trigger())) {
      // The length limit fell inside the marker. A lone `<` could still be anything.
      const bool cut = *trust == Trust::kMarked && input_.take_met_end() && input_.cut_short();
      if (!cut || co_await input_.peek(1) == Input::kEnd) continue;
      begin_block();
      co_return co_await input_.skip_rest();
    }
    if (reading_.in_reasoning && !reading_.tools.empty()) trust = Trust::kUnmarked;
    CallReader reader(reading_, form, *trust);
    if (!co_await reader.section()) continue;
    begin_block();
    co_return true;
  }
  co_return false;
}

template <typename Markers>
Task TurnReader::take_any(const Markers& markers) {
  for (const std::string_view marker : markers) {
    if (!co_await input_.at(marker)) continue;
    input_.advance(marker.size());
    reading_.output.marker();
    co_return true;
  }
  co_return false;
}

Task TurnReader::leftover() {
  if (co_await take_any(never_text_)) co_return true;
  if (markdown_.quoting() || reading_.in_reasoning) co_return false;
  if (reading_.output.finished_calls() > 0 && co_await take_any(call_closers_)) co_return true;
  const bool wraps = at_answer_start() && co_await take_any(dialect_.answer_open);
  if (!wraps && !(answer_is_wrapped_ && co_await take_any(dialect_.answer_close))) co_return false;
  answer_is_wrapped_ = true;
  begin_block();
  co_return true;
}

}  // namespace

Task read_turn(Reading& reading) {
  TurnReader reader(reading);
  co_return co_await reader.run();
}

}  // namespace sluice::chat
