#include "chat/reply/detokenizer.h"

namespace sluice::chat {

Detokenizer::Detokenizer(std::unique_ptr<Parser> parser, std::string prefill,
                         const std::vector<std::string>& end_markers, const ReplyOptions& options,
                         bool parallel_calls)
    : parser_(std::move(parser)),
      parsed_bytes_(std::move(prefill)),
      end_markers_(end_markers),
      stop_strings_(options.sampling.stop),
      include_stop_string_(options.sampling.include_stop_str_in_output),
      parallel_calls_(parallel_calls),
      verbatim_(!parser_) {}

std::string Detokenizer::before_end(std::string_view bytes) {
  std::string passed;
  while (const std::string* marker = end_markers_.push(bytes, passed)) {
    if (end_markers_enabled_) {
      ended_ = true;
      break;
    }
    passed += *marker;
  }
  return passed;
}

void Detokenizer::parse(std::string_view bytes) {
  if (verbatim_) return add_text(bytes);
  parsed_bytes_ += bytes;
  std::vector<Event> parsed;
  parser_->push(before_end(bytes), parsed);
  emit_parsed(parsed);
}

void Detokenizer::add_text(std::string_view bytes) {
  verbatim_ = true;
  std::string text;
  utf8_.push(before_end(bytes), text);
  emit_text(text);
}

void Detokenizer::finish(bool truncated) {
  std::string held;
  end_markers_.flush(held);
  if (verbatim_) {
    std::string text;
    utf8_.push(held, text);
    utf8_.flush(text);
    emit_text(text);
  } else {
    std::vector<Event> parsed;
    parser_->push(held, parsed);
    parser_->finish(truncated, parsed);
    emit_parsed(parsed);
  }
  release_text();
}

std::optional<GrammarTrigger> Detokenizer::take_grammar_trigger() {
  std::optional<GrammarTrigger> grammar_trigger = verbatim_ ? std::nullopt : parser_->take_grammar_trigger();
  if (grammar_trigger) grammar_trigger->prefix.append(parsed_bytes_, grammar_trigger->offset);
  return grammar_trigger;
}

void Detokenizer::emit_parsed(std::vector<Event>& parsed) {
  for (Event& event : parsed) {
    if (const auto* delta = std::get_if<TextDelta>(&event)) {
      emit_text(delta->text);
    } else if (!closed_) {
      release_text();
      if (std::holds_alternative<CallEnd>(event)) {
        ++finished_calls_;
        closed_ = !parallel_calls_;
        ended_ |= closed_;
      }
      events_.push_back(std::move(event));
    }
  }
}

void Detokenizer::emit_text(std::string_view text) {
  if (closed_) return;
  std::string shown;
  while (const std::string* stop = stop_strings_.push(text, shown)) {
    if (stop_strings_enabled_) {
      stop_string_ = *stop;
      ended_ = closed_ = true;
      break;
    }
    shown += *stop;
  }
  remove_hidden(shown);
  if (stop_string_ && include_stop_string_) shown += *stop_string_;
  if (!shown.empty()) events_.emplace_back(TextDelta{std::move(shown)});
}

void Detokenizer::release_text() {
  std::string held;
  stop_strings_.flush(held);
  remove_hidden(held);
  if (!held.empty()) events_.emplace_back(TextDelta{std::move(held)});
}

void Detokenizer::remove_hidden(std::string& text) {
  for (size_t at = 0; !hidden_.empty() && (at = text.find(hidden_.front(), at)) != std::string::npos;) {
    text.erase(at, hidden_.front().size());
    hidden_.erase(hidden_.begin());
  }
}

}  // namespace sluice::chat
