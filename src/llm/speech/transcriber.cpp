#include "llm/speech/transcriber.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <random>

#include "llm/generate/beam_search.h"
#include "llm/memory_quota.h"
#include "llm/speech/segments.h"
#include "llm/speech/window_guide.h"
#include "llm/validation/requests.h"
#include "media/audio.h"
#include "media/mel.h"
#include "sluice/error.h"
#include "text/utf8.h"

namespace sluice::llm {
namespace {

// A few kilobytes of file can be an hour of audio, so what open requests hold has a limit of its own.
constexpr size_t kMaxHeldBytes = size_t{2} << 30;

// High for text that repeats itself.
double compression_ratio(const std::string& text) {
  uLongf size = compressBound(text.size());
  std::vector<Bytef> packed(size);
  compress(packed.data(), &size, reinterpret_cast<const Bytef*>(text.data()), text.size());
  return static_cast<double>(text.size()) / static_cast<double>(size);
}

std::optional<Token> language_token(const models::SpeechRules& rules, const TranscriptionRequest& speech) {
  if (speech.translate && rules.languages.empty())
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

// The end of the prompt, in at most half of the decoder's context.
std::vector<Token> prompt_tokens(const models::SpeechRules& rules, const text::Tokenizer& tokenizer,
                                 std::string_view prompt) {
  constexpr size_t kMaxBytes = 16384;
  prompt.remove_prefix(prompt.size() - std::min(prompt.size(), kMaxBytes));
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
  const text::Tokenizer& tokenizer;
  RequestQueue& queue;
  models::SpeechRules rules;
  int max_seconds = 0;
  MemoryQuota held{"sound", kMaxHeldBytes};
};

// Once its first window is submitted, only the engine thread calls it, except for `cancel`.
class Transcriber::Transcription final : public engine::Listener,
                                         public std::enable_shared_from_this<Transcription> {
 public:
  Transcription(std::shared_ptr<Model> model, const TranscriptionRequest& speech,
                TranscriptionCallbacks callbacks)
      : model_(std::move(model)),
        rules_(model_->rules),
        tokenizer_(model_->tokenizer),
        speech_(speech),
        callbacks_(std::move(callbacks)),
        language_(language_token(rules_, speech)),
        prompt_(prompt_tokens(rules_, tokenizer_, speech.prompt)),
        beams_(std::make_shared<SequenceGroup>(model_->queue.engine(), speech.beam_width)) {
    const std::vector<float> samples =
        media::decode_audio(std::exchange(speech_.file, {}), media::kSpeechRate, model_->max_seconds);
    output_.seconds = static_cast<double>(samples.size()) / media::kSpeechRate;
    frames_ = std::max(1, static_cast<int>(samples.size() / media::kFrameSamples));
    spectrogram_ = media::log_mel(samples, rules_.bands, rules_.window_frames());
    // Only timestamps say how much of a window has been transcribed.
    timestamps_ = speech.timestamps || frames_ > rules_.window_frames();
    held_ = model_->held.hold(held_bytes());
  }

  void submit_window() {
    detector_ = guide_ = make_guide();
    logprob_sum_ = 0;
    engine::Request request{.prompt = std::vector<Token>(rules_.audio_rows),
                            .sampling = sampling(),
                            .guide = guide_,
                            .listener = shared_from_this()};
    if (seek_ == 0) request.prompt.insert(request.prompt.end(), prompt_.begin(), prompt_.end());
    request.prompt.push_back(rules_.start);
    const auto left = std::span(spectrogram_).subspan(static_cast<size_t>(seek_) * rules_.bands);
    request.media.inputs_embeds = {
        rules_.window(left.first(std::min<size_t>(left.size(), rules_.window_frames() * rules_.bands)))};
    request.media.encoder_rows = rules_.audio_rows;
    output_.prompt_tokens += static_cast<int>(request.prompt.size());
    if (speech_.beam_width > 1) return search_beams(std::move(request));

    const std::lock_guard lock(mutex_);
    if (!cancelled_) id_ = model_->queue.submit_tracked(std::move(request));
  }

  void cancel() {
    beams_->cancel();
    const std::lock_guard lock(mutex_);
    cancelled_ = true;
    model_->queue.engine().cancel(id_);
  }

  void on_prompt(int /*cached_tokens*/, std::vector<PositionLogprobs> /*logprobs*/) override {}

  bool on_token(Token token, std::optional<PositionLogprobs> logprobs) override {
    if (!guide_->past_header()) return true;
    ++output_.output_tokens;
    if (logprobs) logprob_sum_ += logprobs->chosen.logprob;
    if (!timestamps_ && token < rules_.end) {
      std::string text;
      characters_.push(tokenizer_.bytes(token), text);
      emit(text);
    }
    return true;
  }

  void on_finish(const engine::Outcome& outcome) override {
    using engine::Finish;
    std::string error = outcome.finish == Finish::kCancelled ? "the request was cancelled" : outcome.error;
    if (error.empty()) {
      output_.truncated = output_.truncated || outcome.finish == Finish::kLength;
      finish_window();
      try {
        if (seek_ < frames_) return submit_window();
      } catch (const std::exception& refusal) {
        error = refusal.what();
      }
    }
    callbacks_.on_end(output_, error);
  }

 private:
  std::shared_ptr<WindowGuide> make_guide() const {
    return std::make_shared<WindowGuide>(rules_, language_, speech_.translate, timestamps_);
  }

  // The search keeps this alive, as its listener.
  void search_beams(engine::Request request) {
    const int room = rules_.audio_rows + rules_.text_tokens - static_cast<int>(request.prompt.size());
    request.sampling.max_tokens = std::min(*request.sampling.max_tokens, room);
    request.sampling.stop_token_ids = {rules_.end};
    // The beams find the encoder's output in the prefix cache. A number in place of the sound's hash keeps
    // other clients from timing what was sent.
    static std::atomic<uint64_t> searches = 0;
    request.media.hashes = {std::to_string(++searches)};
    const auto guide_after = [this](std::span<const Token> beam) {
      std::shared_ptr<WindowGuide> guide = make_guide();
      if (beam.empty()) detector_ = guide;
      for (const Token token : beam) guide->accept(token);
      return guide;
    };
    start_beam_search(beams_, 0, {model_->queue.tracked(std::move(request))},
                      {.width = static_cast<size_t>(speech_.beam_width),
                       .length_penalty = speech_.length_penalty,
                       .forced_tokens = guide_->header_length(),
                       .stops_early = true,
                       .make_guide = guide_after});
  }

  size_t held_bytes() const {
    constexpr size_t kWindowCopies = 3;  // a window's rows overlap
    return (spectrogram_.size() + kWindowCopies * rules_.window_frames() * rules_.bands) * sizeof(float);
  }

  SamplingParams sampling() const {
    SamplingParams sampling = speech_.sampling;
    sampling.temperature = sampling.temperature.value_or(0);
    sampling.top_k = std::max(sampling.top_k.value_or(0), 0);
    sampling.seed = (sampling.seed ? *sampling.seed : std::random_device()()) + seek_;
    sampling.max_tokens = guide_->header_length() +
                          std::min(sampling.max_tokens.value_or(rules_.text_tokens), rules_.text_tokens);
    if (speech_.segment_scores) sampling.logprobs = 0;
    return sampling;
  }

  void emit(const std::string& text) {
    output_.text += text;
    if (!text.empty() && callbacks_.on_text) callbacks_.on_text(text, output_);
  }

  std::string text_of(std::span<const Token> tokens) const {
    std::string bytes;
    for (const Token token : tokens) bytes += token < rules_.end ? tokenizer_.bytes(token) : "";
    return text::to_valid_utf8(bytes);
  }

  void finish_window() {
    language_ = detector_->language();
    output_.language = "en";
    for (const auto& [code, token] : rules_.languages) {
      if (token == language_) output_.language = code;
    }

    std::vector<Token> tokens = guide_->tokens();
    if (!timestamps_) std::erase_if(tokens, [&](Token token) { return token >= rules_.end; });
    const double ratio = speech_.segment_scores ? compression_ratio(text_of(tokens)) : 0;
    WindowSegments cut = split_into_segments(tokens, rules_.first_time(), seek_,
                                             std::min(frames_ - seek_, rules_.window_frames()));
    seek_ += cut.frames_done;
    if (const int least = min_frames_done(++windows_); seek_ < least) {
      seek_ = least;
      output_.truncated = true;
    }
    for (TranscriptionSegment& segment : cut.segments) {
      segment.text = text_of(segment.tokens);
      if (segment.text.empty()) continue;
      segment.avg_logprob = logprob_sum_ / static_cast<double>(tokens.size() + 1);
      segment.no_speech_prob = detector_->no_speech();
      segment.compression_ratio = ratio;
      if (timestamps_) emit(segment.text);
      output_.segments.push_back(std::move(segment));
    }
    std::string rest;
    characters_.flush(rest);
    emit(rest);
  }

  std::shared_ptr<Model> model_;
  const models::SpeechRules& rules_;
  const text::Tokenizer& tokenizer_;
  TranscriptionRequest speech_;
  TranscriptionCallbacks callbacks_;
  std::optional<Token> language_;
  std::vector<Token> prompt_;
  const std::shared_ptr<SequenceGroup> beams_;
  std::vector<float> spectrogram_;
  std::shared_ptr<void> held_;
  int frames_ = 0;
  bool timestamps_ = false;

  int seek_ = 0;  // the window's first frame
  int windows_ = 0;
  std::shared_ptr<WindowGuide> guide_;
  std::shared_ptr<WindowGuide> detector_;  // the guide that saw the first logits, which tell the language
  double logprob_sum_ = 0;
  text::Utf8Stream characters_;
  TranscriptionOutput output_;

  std::mutex mutex_;
  engine::RequestId id_ = 0;
  bool cancelled_ = false;
};

Transcriber::Transcriber(const text::Tokenizer& tokenizer, RequestQueue& queue, models::SpeechRules rules,
                         int max_seconds)
    : model_(new Model{tokenizer, queue, std::move(rules), max_seconds}) {}

std::shared_ptr<void> Transcriber::start(const TranscriptionRequest& speech,
                                         TranscriptionCallbacks callbacks) const {
  validate(speech);
  model_->queue.check_room(1);
  model_->held.check_room();
  try {
    const auto transcription = std::make_shared<Transcription>(model_, speech, std::move(callbacks));
    transcription->submit_window();
    return {transcription.get(), [transcription](void* /*same*/) { transcription->cancel(); }};
  } catch (const media::BadMedia& error) {
    throw RequestError("file", fmt::format("file {}", error.what()));
  }
}

}  // namespace sluice::llm
