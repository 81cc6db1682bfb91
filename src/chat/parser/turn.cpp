// The reasoning parser for every dialect but Harmony. It splits a turn into reasoning and content, and hands
// tool calls to ToolCallParser.
#include <algorithm>
#include <bitset>
#include <cctype>

#include "chat/parser/markdown.h"
#include "chat/parser/state.h"
#include "chat/parser/tool_call_parser.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

class TurnParser {
 public:
  explicit TurnParser(ParserState& state);

  Task run();

 private:
  Task marker();
  Task open_reasoning();
  Task close_reasoning();
  Task calls();
  Task sees_bare_call();
  Task stray_marker();
  Task header();
  template <typename Markers>
  Task take_any(const Markers& markers);

  std::optional<Confidence> confidence_here(const ToolCallFormat& format) const;
  bool at_answer_start() const { return !state_.in_reasoning && !state_.output.has_answer(); }
  void begin_block();

  ParserState& state_;
  Input& input_;
  const Dialect& dialect_;
  std::bitset<256> first_bytes_;
  std::vector<std::string_view> ignored_markers_;
  std::vector<std::string_view> call_closers_;
  Markdown markdown_;
  bool answer_is_wrapped_ = false;
};

TurnParser::TurnParser(ParserState& state) : state_(state), input_(state.input), dialect_(state.dialect) {
  ignored_markers_ = dialect_.ignored_tokens;
  if (!dialect_.recipients.open.empty()) ignored_markers_.push_back(dialect_.recipients.next_message);
  for (const std::string_view marker : dialect_.markers()) {
    const std::string_view part = first_part(marker);
    if (part.empty()) continue;
    first_bytes_.set(static_cast<unsigned char>(part[0]));
    const bool is_stop = std::ranges::count(dialect_.stops, part) > 0;
    if (is_control_marker(part) && part.ends_with('>') && !is_stop) ignored_markers_.push_back(part);
  }
  for (const ToolCallFormat& format : dialect_.call_formats) {
    if (!format.trigger().empty()) first_bytes_.set(static_cast<unsigned char>(format.trigger()[0]));
    for (size_t byte = 0; format.trigger().empty() && byte < first_bytes_.size(); ++byte) {
      if (state_.tools.any_begins_with(std::string(1, static_cast<char>(byte)))) first_bytes_.set(byte);
    }
    for (const std::string_view closer : {trim(format.close), trim(format.section_close), format.tags.end}) {
      if (closer.starts_with('<')) call_closers_.push_back(closer);
    }
  }
}

Task TurnParser::run() {
  if (state_.in_reasoning) {
    state_.output.marker();
  } else {
    state_.grammar_trigger = GrammarTrigger{};
  }
  for (int byte = co_await input_.peek(); byte != Input::kEnd; byte = co_await input_.peek()) {
    if (first_bytes_[byte] && co_await marker()) continue;
    markdown_.add(static_cast<char>(byte));
    state_.pass(state_.in_reasoning ? Channel::kReasoning : Channel::kAnswer, static_cast<char>(byte));
  }
  co_return true;
}

Task TurnParser::marker() {
  if (co_await open_reasoning()) co_return true;
  if (co_await close_reasoning()) co_return true;
  if (co_await calls()) co_return true;
  co_return co_await stray_marker();
}

void TurnParser::begin_block() {
  markdown_ = {};
  state_.output.marker();
}

Task TurnParser::open_reasoning() {
  for (const std::string& opener : dialect_.reasoning.open) {
    const bool is_phrase =
        std::isalpha(static_cast<unsigned char>(opener[0])) != 0 && !is_control_marker(opener);
    if (is_phrase ? !at_answer_start() : markdown_.quoting() && !is_control_marker(opener)) continue;
    if (!co_await input_.at(opener)) continue;
    input_.advance(opener.size());
    begin_block();
    state_.in_reasoning = true;
    state_.grammar_trigger.reset();
    const std::string& label = dialect_.reasoning.label;
    input_.take_hit_end();
    if (!label.empty() && co_await input_.at(label)) {
      if (std::isalnum(co_await input_.peek(label.size())) == 0) input_.advance(label.size());
    } else if (input_.take_hit_end()) {
      co_await input_.skip_rest();
    }
    co_return true;
  }
  co_return false;
}

Task TurnParser::close_reasoning() {
  for (const std::string& closer : dialect_.reasoning.close) {
    const bool is_phrase = std::isalpha(static_cast<unsigned char>(closer[0])) != 0;
    if (!state_.in_reasoning && (is_phrase || (markdown_.quoting() && !is_control_marker(closer)))) continue;
    if (!co_await input_.at(closer)) continue;
    // Reasoning may leave a code fence open, so its closer is quoted only with backticks on both sides.
    if (markdown_.last() == '`' && markdown_.quoting() && !is_control_marker(closer)) {
      if (co_await input_.at("`", closer.size())) continue;
    }
    input_.advance(closer.size());
    if (state_.in_reasoning) {
      begin_block();
      state_.in_reasoning = false;
      state_.grammar_trigger = GrammarTrigger{GrammarTrigger::Kind::kAnswer, "", input_.position()};
    } else {
      state_.output.marker();
    }
    co_return true;
  }
  co_return false;
}

// Returns nullopt if a call in this format cannot begin here.
std::optional<Confidence> TurnParser::confidence_here(const ToolCallFormat& format) const {
  const bool cannot_be_text =
      format.confidence == Confidence::kUnambiguous && is_control_marker(format.trigger());
  if (format.place == Place::kAnswerStart && !at_answer_start()) return std::nullopt;
  if (format.place == Place::kLineStart && !markdown_.at_line_start()) return std::nullopt;
  if (markdown_.quoting() && !cannot_be_text) return std::nullopt;
  if (state_.in_reasoning && (!dialect_.calls_end_reasoning || format.confidence != Confidence::kUnambiguous))
    return std::nullopt;
  if (cannot_be_text) return format.confidence;
  if (state_.tools.empty() && !(state_.hide_calls && format.confidence == Confidence::kUnambiguous))
    return std::nullopt;
  const bool in_doubt = state_.in_reasoning || markdown_.inside_sentence();
  return in_doubt ? std::max(format.confidence, Confidence::kAmbiguous) : format.confidence;
}

// An offered tool's name and a brace, as in Gemma's calls. In the middle of a line it could be code, so there
// the first value must be a string in Gemma's quotes.
Task TurnParser::sees_bare_call() {
  const auto is_word = [](int byte) { return std::isalnum(byte) != 0 || byte == '_'; };
  if (is_word(static_cast<unsigned char>(markdown_.last()))) co_return false;
  std::string name;
  for (int byte = co_await input_.peek(); byte != '{'; byte = co_await input_.peek(name.size())) {
    name += static_cast<char>(byte);
    if (byte == Input::kEnd || !state_.tools.any_begins_with(name)) co_return false;
  }
  if (!state_.tools.has(name)) co_return false;
  if (markdown_.at_line_start()) co_return true;
  size_t ahead = name.size() + 1;
  while (is_word(co_await input_.peek(ahead))) ++ahead;
  if (!co_await input_.at(":", ahead)) co_return false;
  co_return co_await input_.at(kGemmaQuote, ahead + 1);
}

Task TurnParser::calls() {
  for (const ToolCallFormat& format : dialect_.call_formats) {
    std::optional<Confidence> confidence = confidence_here(format);
    if (!confidence || !input_.can_backtrack()) continue;
    input_.take_hit_end();
    if (format.trigger().empty()) {
      if (!co_await sees_bare_call()) continue;
    } else if (!co_await input_.at(format.trigger())) {
      // The length limit may have truncated the marker. A lone `<` is still emitted as text.
      const bool cut = *confidence == Confidence::kUnambiguous && input_.take_hit_end() && input_.truncated();
      if (!cut || co_await input_.peek(1) == Input::kEnd) continue;
      begin_block();
      co_return co_await input_.skip_rest();
    }
    if (state_.in_reasoning && !state_.tools.empty()) confidence = Confidence::kAmbiguous;
    ToolCallParser parser(state_, format, *confidence);
    if (!co_await parser.section()) continue;
    begin_block();
    co_return true;
  }
  co_return false;
}

template <typename Markers>
Task TurnParser::take_any(const Markers& markers) {
  for (const std::string_view marker : markers) {
    if (!co_await input_.at(marker)) continue;
    input_.advance(marker.size());
    state_.output.marker();
    co_return true;
  }
  co_return false;
}

Task TurnParser::header() {
  constexpr size_t kMaxHeaderBytes = 256;
  const Recipients& recipients = dialect_.recipients;
  if (!co_await input_.at(recipients.open)) co_return false;
  for (size_t ahead = recipients.open.size(); ahead < kMaxHeaderBytes; ++ahead) {
    if (co_await input_.at(recipients.close, ahead)) {
      input_.advance(ahead + recipients.close.size());
      begin_block();
      co_return true;
    }
    const int byte = co_await input_.peek(ahead);
    if (byte == Input::kEnd && input_.truncated() && markdown_.at_line_start())
      co_return co_await input_.skip_rest();
    if (byte == Input::kEnd || is_space(byte)) break;
  }
  co_return false;
}

Task TurnParser::stray_marker() {
  if (co_await header()) co_return true;
  if (co_await take_any(ignored_markers_)) co_return true;
  if (markdown_.quoting() || state_.in_reasoning) co_return false;
  if (state_.output.finished_calls() > 0 && co_await take_any(call_closers_)) co_return true;
  const bool wraps = at_answer_start() && co_await take_any(dialect_.answer_open);
  if (!wraps && !(answer_is_wrapped_ && co_await take_any(dialect_.answer_close))) co_return false;
  answer_is_wrapped_ = true;
  begin_block();
  co_return true;
}

}  // namespace

Task parse_turn(ParserState& state) {
  TurnParser parser(state);
  co_return co_await parser.run();
}

}  // namespace sluice::chat
