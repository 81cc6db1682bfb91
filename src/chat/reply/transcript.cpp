#include "chat/reply/transcript.h"

namespace sluice::chat {

Transcript::Transcript(std::unique_ptr<Parser> parser, std::string prefill,
                       const std::vector<std::string>& end_markers, const ReplyOptions& options,
                       bool parallel_calls)
    : parser_(std::move(parser)),
      parsed_bytes_(std::move(prefill)),
      end_markers_(end_markers),
      stop_strings_(options.sampling.stop),
      include_stop_string_(options.sampling.include_stop_str_in_output),
      parallel_calls_(parallel_calls),
      verbatim_(!parser_) {}

std::string Transcript::before_end(std::string_view bytes) {
  std::string passed;
  while (const std::string* marker = end_markers_.push(bytes, passed)) {
    if (heeds_end_markers_) {
      ended_ = true;
      break;
    }
    passed += *marker;
  }
  return passed;
}

void Transcript::parse(std::string_view bytes) {
  if (verbatim_) return add_text(bytes);
  parsed_bytes_ += bytes;
  std::vector<Event> parsed;
  parser_->push(before_end(bytes), parsed);
  pass_on(parsed);
}

void Transcript::add_text(std::string_view bytes) {
  verbatim_ = true;
  std::string text;
  utf8_.push(before_end(bytes), text);
  show(text);
}

void Transcript::finish(bool cut_short) {
  std::string held;
  end_markers_.flush(held);
  if (verbatim_) {
    std::string text;
    utf8_.push(held, text);
    utf8_.flush(text);
    show(text);
  } else {
    std::vector<Event> parsed;
    parser_->push(held, parsed);
    parser_->finish(cut_short, parsed);
    pass_on(parsed);
  }
  release_text();
}

std::optional<Opening> Transcript::take_opening() {
  std::optional<Opening> opening = verbatim_ ? std::nullopt : parser_->take_opening();
  if (opening) opening->prefix.append(parsed_bytes_, opening->offset);
  return opening;
}

void Transcript::pass_on(std::vector<Event>& parsed) {
  for (Event& event : parsed) {
    if (const auto* delta = std::get_if<TextDelta>(&event)) {
      show(delta->text);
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

void Transcript::show(std::string_view text) {
  if (closed_) return;
  std::string shown;
  while (const std::string* stop = stop_strings_.push(text, shown)) {
    if (heeds_stop_strings_) {
      if (include_stop_string_) shown += *stop;
      stop_string_ = *stop;
      ended_ = closed_ = true;
      break;
    }
    shown += *stop;
  }
  if (!shown.empty()) events_.emplace_back(TextDelta{std::move(shown)});
}

void Transcript::release_text() {
  std::string held;
  stop_strings_.flush(held);
  if (!held.empty()) events_.emplace_back(TextDelta{std::move(held)});
}

}  // namespace sluice::chat
