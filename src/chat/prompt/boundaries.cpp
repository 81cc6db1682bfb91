#include "chat/prompt/boundaries.h"

#include <algorithm>

#include "chat/dialects/harmony.h"
#include "chat/white_space.h"
#include "sluice/error.h"
#include "text/utf8.h"

namespace sluice::chat {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kMaxGenerationPromptBytes = 96;

using text::character_start;

// In formats like Harmony's, one marker closes both the reasoning and the answer, and so ends no turn.
bool separates_reasoning(const Renderer& renderer, std::string_view marker) {
  const Message answer{.role = Role::kAssistant, .content = "#answer#", .reasoning = "#reasoning#"};
  try {
    const std::string text =
        renderer.render({.messages = {{.content = "Hi"}, answer}, .add_generation_prompt = false}, {});
    const size_t answer_at = text.find(answer.content);
    return answer_at != kNone && text.find(marker, text.find(answer.reasoning)) < answer_at;
  } catch (const RequestError&) {
    return false;
  }
}

}  // namespace

PromptBoundaries::PromptBoundaries(const Renderer& renderer, const Dialect& dialect, const Escaper& escaper)
    : dialect_(dialect), escaper_(escaper) {
  const Message first{.content = "#first#"};
  const Message answer{.role = Role::kAssistant, .content = "#answer#"};
  const Message second{.content = "#second#"};
  std::string short_one;
  std::string long_one;
  try {
    short_one = renderer.render({.messages = {first}}, {});
    long_one = renderer.render({.messages = {first, answer, second}}, {});
  } catch (const RequestError&) {
    return;  // such a template gets only the end-of-history boundary
  }
  const size_t alone = short_one.find(first.content);
  const size_t first_at = long_one.find(first.content);
  const size_t second_at = long_one.find(second.content);
  if (alone == kNone || first_at == kNone || second_at == kNone) return;
  if (const size_t answer_at = long_one.find(answer.content); answer_at < second_at) {
    const size_t end = answer_at + answer.content.size();
    after_answer_ = long_one.substr(end, second_at - end);
    if (separates_reasoning(renderer, first_part(after_answer_))) after_answer_.clear();
  }
  size_t size = 0;
  while (size < std::min(first_at, second_at) &&
         long_one[first_at - size - 1] == long_one[second_at - size - 1])
    ++size;
  before_user_ = long_one.substr(first_at - size, size);
  const std::string_view after = std::string_view(short_one).substr(alone + first.content.size());
  const std::string_view in_history = std::string_view(long_one).substr(first_at + first.content.size());
  before_assistant_ =
      after.substr(0, character_start(after, std::ranges::mismatch(after, in_history).in1 - after.begin()));
}

std::string PromptBoundaries::first_words(const Message& message) const {
  const std::string escaped = escaper_.text(trim(message.content).substr(0, 256));
  return escaped.substr(0, character_start(escaped, 128));
}

// The offset of the marker that opens a reasoning block at the end of `text`, or kNone.
size_t PromptBoundaries::open_reasoning_at(std::string_view text) const {
  text = trim_end(text);
  if (text.ends_with(dialect_.reasoning.label)) text.remove_suffix(dialect_.reasoning.label.size());
  for (const std::string& opener : dialect_.reasoning.open) {
    if (text.ends_with(opener)) return text.size() - opener.size();
  }
  return kNone;
}

std::vector<size_t> PromptBoundaries::shared_prefixes(std::string_view text,
                                                      const Conversation& conversation) const {
  std::vector<size_t> offsets;
  const std::vector<Message>& messages = conversation.messages;
  const auto is_user = [](const Message& message) { return message.role == Role::kUser; };
  const auto first_user = std::ranges::find_if(messages, is_user);
  if (first_user != messages.end() && !before_assistant_.empty()) {
    const std::string first = first_words(*first_user);
    const size_t opened = text.find(before_user_ + first);
    offsets.push_back(opened != kNone ? opened + before_user_.size()
                                      : text.find(first, text.find(before_user_)));

    const std::string last = first_words(*std::find_if(messages.rbegin(), messages.rend(), is_user));
    size_t at = text.rfind(before_user_ + last);
    if (at == kNone) at = text.rfind(last);
    at = text.find(before_assistant_, at);
    if (at != kNone) offsets.push_back(at + before_assistant_.size());
  }
  const size_t tail =
      text.size() - std::min(text.size(), kMaxGenerationPromptBytes + before_assistant_.size());
  const size_t opener = before_assistant_.empty() ? kNone : text.substr(tail).rfind(before_assistant_);
  offsets.push_back(opener != kNone ? tail + opener + before_assistant_.size()
                                    : std::min(open_reasoning_at(text), text.size()));
  std::erase(offsets, kNone);
  std::ranges::sort(offsets);
  return offsets;
}

void PromptBoundaries::find_reply_start(std::string_view text, const Conversation& conversation,
                                        Prompt& prompt) const {
  size_t start = text.size();
  const Message& last = conversation.messages.back();
  if (dialect_.is_harmony()) {
    const size_t opener = text.rfind(harmony::kAssistant);
    if (conversation.continue_final_message && last.role == Role::kAssistant && opener != kNone)
      start = opener + harmony::kAssistant.size();
  } else if (conversation.continue_final_message && last.role == Role::kAssistant) {
    // The template may have trimmed the message, or moved its reasoning.
    const std::string written = escaper_.prefill(trim(last.content));
    const std::string_view kept = trim_end(text);
    start = kept.size() - (std::mismatch(kept.rbegin(), kept.rend(), written.rbegin(), written.rend()).first -
                           kept.rbegin());
    if (written.empty()) start = text.size();
  } else {
    // A template may open a call for the model.
    for (const ToolCallFormat& format : dialect_.call_formats) {
      const std::string opener = std::string(format.section_open).append(format.open);
      const size_t at = text.rfind(format.trigger());
      if (format.confidence == Confidence::kUnambiguous && at != kNone &&
          opener.starts_with(trim_end(text.substr(at))))
        start = at;
    }
  }
  const std::string_view before = text.substr(0, character_start(text, start));
  prompt.prefill = unescape(text.substr(before.size()));
  prompt.starts_in_reasoning = open_reasoning_at(before) != kNone;
  const auto closes = [&](const std::string& closer) { return trim_end(before).ends_with(closer); };
  prompt.may_open_reasoning = dialect_.is_harmony() || std::ranges::none_of(dialect_.reasoning.close, closes);
}

}  // namespace sluice::chat
