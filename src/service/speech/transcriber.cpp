#include "service/speech/transcriber.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <random>

#include "media/audio.h"
#include "media/mel.h"
#include "service/held_bytes.h"
#include "service/speech/segments.h"
#include "service/speech/window_guide.h"
#include "sluice/error.h"
#include "text/utf8.h"

namespace sluice::service {
namespace {

// A few kilobytes of file can be an hour of sound, so what open requests hold has a limit of its own.
constexpr size_t kMostHeldBytes = size_t{2} << 30;

// High for text that repeats itself.
double compression_ratio(const std::string& text) {
  uLongf size = compressBound(text.size());
  std::vector<Bytef> packed(size);
  compress(packed.data(), &size, reinterpret_cast<const Bytef*>(text.data()), text.size());
  return static_cast<double>(text.size()) / static_cast<double>(size);
}

std::optional<Token> language_token(const models::SpeechRules& rules, const TranscriptionRequest& speech) {
  if (speech.translates && rules.languages.empty())
    throw RequestError("model", "this model knows English alone, and cannot translate");
  // Browsers and phones add a region, as in "en-GB".
  const std::string code = text::lower_case(speech.language.substr(0, speech.language.find_first_of("-_")));
  if (code.empty() || (code == "en" && rules.languages.empty())) return std::nullopt;
  if (const auto found = rules.languages.find(code); found != rules.languages.end()) return found->second;
  std::string known;
  for (const auto& [other, token] : rules.languages) known += (known.empty() ? "" : ", ") + other;
  throw RequestError("language", fmt::format("language must be one of {}, but is \"{}\"",
                                             known.empty() ? "en" : known, speech.language.substr(0, 64)));
}

// The end of it, in at most half of the room for text.
std::vector<Token> earlier_tokens(const models::SpeechRules& rules, const text::Tokenizer& tokenizer,
                                  std::string_view prompt) {
  constexpr size_t kMostBytes = 16384;
  prompt.remove_prefix(prompt.size() - std::min(prompt.size(), kMostBytes));
  const size_t first = prompt.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  prompt = prompt.substr(first, prompt.find_last_not_of(" \t\r\n") + 1 - first);
  std::vector<Token> tokens = tokenizer.encode(" " + text::to_valid_utf8(prompt), false);
  std::erase_if(tokens, [&](Token token) { return token >= rules.end; });
  tokens.erase(tokens.begin(),
               tokens.end() - std::min<ptrdiff_t>(std::ssize(tokens), rules.text_tokens / 2 - 1));
  tokens.insert(tokens.begin(), rules.earlier_text);
  return tokens;
}

}  // namespace

struct Transcriber::Model {
  Submitter submitter;
  models::SpeechRules rules;
  int max_seconds = 0;
  HeldBytes held{"sound", kMostHeldBytes};
};

// Once its first window is submitted, only the engine thread calls it, but for `cancel`.
class Transcriber::Hearing final : public engine::Listener, public std::enable_shared_from_this<Hearing> {
 public:
  Hearing(std::shared_ptr<Model> model, const TranscriptionRequest& speech, SpeechListener listener)
      : model_(std::move(model)),
        rules_(model_->rules),
        tokenizer_(model_->submitter.service().processor().tokenizer()),
        speech_(speech),
        listener_(std::move(listener)),
        language_(language_token(rules_, speech)),
        earlier_(earlier_tokens(rules_, tokenizer_, speech.prompt)) {
    const std::vector<float> samples =
        media::decode_audio(std::exchange(speech_.file, {}), media::kSpeechRate, model_->max_seconds);
    heard_.seconds = static_cast<double>(samples.size()) / media::kSpeechRate;
    frames_ = std::max(1, static_cast<int>(samples.size() / media::kFrameSamples));
    spectrogram_ = media::log_mel(samples, rules_.bands, rules_.window_frames());
    // Only its times say how much of a window the model has written down.
    timed_ = speech.wants_times || frames_ > rules_.window_frames();
    held_ = model_->held.hold(held_bytes());
  }

  void submit_window() {
    guide_ = std::make_shared<WindowGuide>(rules_, language_, speech_.translates, timed_);
    logprob_sum_ = 0;
    engine::Request request{.prompt = std::vector<Token>(rules_.audio_rows),
                            .sampling = sampling(),
                            .guide = guide_,
                            .listener = shared_from_this()};
    if (seek_ == 0) request.prompt.insert(request.prompt.end(), earlier_.begin(), earlier_.end());
    request.prompt.push_back(rules_.start);
    const auto left = std::span(spectrogram_).subspan(static_cast<size_t>(seek_) * rules_.bands);
    request.media.spans = {
        rules_.window(left.first(std::min<size_t>(left.size(), rules_.window_frames() * rules_.bands)))};
    heard_.prompt_tokens += static_cast<int>(request.prompt.size());

    const std::lock_guard lock(mutex_);
    if (!cancelled_) id_ = model_->submitter.submit(std::move(request));
  }

  void cancel() {
    const std::lock_guard lock(mutex_);
    cancelled_ = true;
    model_->submitter.cancel(id_);
  }

  void on_prompt(int /*cached_tokens*/, std::vector<PositionLogprobs> /*logprobs*/) override {}

  bool on_token(Token token, std::optional<PositionLogprobs> logprobs) override {
    if (!guide_->past_header()) return true;
    ++heard_.output_tokens;
    if (logprobs) logprob_sum_ += logprobs->chosen.logprob;
    if (!timed_ && token < rules_.end) {
      std::string text;
      characters_.push(tokenizer_.bytes(token), text);
      say(text);
    }
    return true;
  }

  void on_finish(const engine::Outcome& outcome) override {
    using engine::Finish;
    std::string error = outcome.finish == Finish::kCancelled ? "the request was cancelled" : outcome.error;
    if (error.empty()) {
      heard_.cut = heard_.cut || outcome.finish == Finish::kLength;
      take_window();
      try {
        if (seek_ < frames_) return submit_window();
      } catch (const std::exception& refusal) {
        error = refusal.what();
      }
    }
    listener_.on_end(heard_, error);
  }

 private:
  size_t held_bytes() const {
    constexpr size_t kWindowCopies = 3;  // a window's rows overlap
    return (spectrogram_.size() + kWindowCopies * rules_.window_frames() * rules_.bands) * sizeof(float);
  }

  SamplingParams sampling() const {
    return {.temperature = speech_.temperature,
            .top_k = speech_.top_k,
            .top_p = speech_.top_p,
            .min_p = speech_.min_p,
            .repetition_penalty = speech_.repetition_penalty,
            .seed = (speech_.seed ? static_cast<uint64_t>(*speech_.seed) : std::random_device()()) + seek_,
            .max_tokens = guide_->header_length() +
                          std::min(speech_.max_tokens.value_or(rules_.text_tokens), rules_.text_tokens),
            .logprobs = speech_.wants_scores ? std::optional(0) : std::nullopt};
  }

  void say(const std::string& text) const {
    if (!text.empty()) listener_.on_text(text);
  }

  std::string text_of(std::span<const Token> tokens) const {
    std::string bytes;
    for (const Token token : tokens) bytes += token < rules_.end ? tokenizer_.bytes(token) : "";
    return text::to_valid_utf8(bytes);
  }

  void take_window() {
    language_ = guide_->language();
    heard_.language = "en";
    for (const auto& [code, token] : rules_.languages) {
      if (token == language_) heard_.language = code;
    }

    std::vector<Token> tokens = guide_->tokens();
    if (!timed_) std::erase_if(tokens, [&](Token token) { return token >= rules_.end; });
    const double ratio = speech_.wants_scores ? compression_ratio(text_of(tokens)) : 0;
    CutWindow cut =
        cut_window(tokens, rules_.first_time(), seek_, std::min(frames_ - seek_, rules_.window_frames()));
    seek_ += cut.frames_done;
    if (const int least = least_frames_done(++windows_); seek_ < least) {
      seek_ = least;
      heard_.cut = true;
    }
    for (Segment& segment : cut.segments) {
      segment.text = text_of(segment.tokens);
      if (segment.text.empty()) continue;
      segment.mean_logprob = logprob_sum_ / static_cast<double>(tokens.size() + 1);
      segment.no_speech = guide_->no_speech();
      segment.compression_ratio = ratio;
      if (timed_) say(segment.text);
      heard_.segments.push_back(std::move(segment));
    }
    std::string rest;
    characters_.flush(rest);
    say(rest);
  }

  std::shared_ptr<Model> model_;
  const models::SpeechRules& rules_;
  const text::Tokenizer& tokenizer_;
  TranscriptionRequest speech_;
  SpeechListener listener_;
  std::optional<Token> language_;
  std::vector<Token> earlier_;
  std::vector<float> spectrogram_;
  std::shared_ptr<void> held_;
  int frames_ = 0;
  bool timed_ = false;

  int seek_ = 0;  // the window's first frame
  int windows_ = 0;
  std::shared_ptr<WindowGuide> guide_;
  double logprob_sum_ = 0;
  text::Utf8Stream characters_;
  TranscriptionOutput heard_;

  std::mutex mutex_;
  engine::RequestId id_ = 0;
  bool cancelled_ = false;
};

Transcriber::Transcriber(Submitter submitter, models::SpeechRules rules, int max_seconds)
    : model_(new Model{submitter, std::move(rules), max_seconds}) {}

std::shared_ptr<void> Transcriber::start(const TranscriptionRequest& speech, SpeechListener listener) const {
  model_->submitter.check_room(1);
  model_->held.check_room();
  try {
    const auto hearing = std::make_shared<Hearing>(model_, speech, std::move(listener));
    hearing->submit_window();
    return {hearing.get(), [hearing](void* /*same*/) { hearing->cancel(); }};
  } catch (const media::BadMedia& error) {
    throw RequestError("file", fmt::format("file {}", error.what()));
  }
}

}  // namespace sluice::service
