#include "api/speech.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "sluice/error.h"

namespace sluice::api {
namespace {

// A form has only text. What is not of the field's type stays text, for the reader to refuse.
json::value typed(std::string_view name, std::string_view text) {
  if (name == "model" || name == "prompt" || name == "language" || name == "response_format")
    return json::string(text);
  if (text == "true" || text == "True" || text == "TRUE") return true;
  if (text == "false" || text == "False" || text == "FALSE") return false;
  if (text.empty()) return nullptr;
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || !std::isfinite(number)) return json::string(text);
  const bool is_switch = name.starts_with("stream") || name == "use_beam_search";
  return is_switch && (number == 0 || number == 1) ? json::value(number == 1) : json::value(number);
}

std::string_view read_format(const Field& fields) {
  const std::string_view format =
      fields["response_format"].one_of({"json", "text", "verbose_json", "srt", "vtt"});
  return format.empty() ? "json" : format;
}

// Ignoring these would give other output than the client asked for.
void refuse_unsupported(const Field& fields) {
  fields["to_language"].one_of({"en"});
  for (const char* key : {"hotwords", "keywords"}) {
    if (fields[key]) fields[key].refuse("left out (its words can go in prompt)");
  }
  if (fields["languages"]) fields["languages"].refuse("left out (language takes one)");
  for (const char* key : {"include", "known_speaker_names"}) {
    if (fields[key]) fields[key].refuse("left out, as it is not supported");
  }
  for (const Field& kind : fields["timestamp_granularities"].items()) kind.one_of({"segment"});
}

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \r\n");
  return first == std::string_view::npos ? ""
                                         : text.substr(first, text.find_last_not_of(" \r\n") + 1 - first);
}

std::string clock_time(double seconds, char point) {
  const int64_t ms = std::llround(seconds * 1000);
  return fmt::format("{:02}:{:02}:{:02}{}{:03}", ms / 3600000, ms / 60000 % 60, ms / 1000 % 60, point,
                     ms % 1000);
}

// On one line, and with nothing that a player would take for a time or, in WebVTT, for markup.
std::string cue_text(std::string_view text, bool vtt) {
  std::string cue;
  for (const char sign : trimmed(text)) {
    if (sign == '\n' || sign == '\r') {
      cue += ' ';
    } else if (vtt && (sign == '&' || sign == '<' || sign == '>')) {
      cue += sign == '&' ? "&amp;" : sign == '<' ? "&lt;" : "&gt;";
    } else {
      while (sign == '>' && cue.ends_with("--")) cue.pop_back();
      cue += sign;
    }
  }
  return cue;
}

std::string subtitles(const TranscriptionOutput& output, bool vtt) {
  std::string text = vtt ? "WEBVTT\n\n" : "";
  const char point = vtt ? '.' : ',';
  int number = 0;
  for (const TranscriptionSegment& segment : output.segments) {
    if (trimmed(segment.text).empty()) continue;
    if (!vtt) text += fmt::format("{}\n", ++number);
    text += fmt::format("{} --> {}\n{}\n\n", clock_time(segment.start, point), clock_time(segment.end, point),
                        cue_text(segment.text, vtt));
  }
  return text;
}

json::array choice(std::string_view text, json::value finish_reason) {
  json::array choices;
  choices.push_back(
      {{"delta", json::object{{"content", text}}}, {"finish_reason", std::move(finish_reason)}});
  return choices;
}

std::string event(const json::value& data) { return "data: " + to_json(data) + "\n\n"; }

constexpr std::string_view kDone = "data: [DONE]\n\n";

}  // namespace

json::object speech_fields(std::span<const FormPart> form) {
  json::object fields;
  json::array granularities;
  for (const auto& [key, content] : form) {
    const std::string name = key.substr(0, key.rfind("[]"));  // OpenAI's clients mark a list's items so
    if (name == "timestamp_granularities") {
      granularities.emplace_back(content);
    } else if (name != "file") {
      fields[name] = typed(name, content);
    }
  }
  fields["timestamp_granularities"] = std::move(granularities);
  return fields;
}

TranscriptionRequest read_speech(const Field& fields, std::span<const FormPart> form, bool translates) {
  const auto file = std::ranges::find(form, "file", &FormPart::name);
  if (file == form.end()) throw RequestError("file", "file is required");
  refuse_unsupported(fields);
  const std::string_view format = read_format(fields);
  const bool timed = format != "json" && format != "text";
  if (timed && fields["stream"].boolean() == true)
    fields["response_format"].refuse("json or text with stream");
  const std::optional<float> temperature = fields["temperature"].number(0, 2);
  const bool uses_beams = fields["use_beam_search"].boolean().value_or(false);
  const int beam_width = fields["n"].integer(1).value_or(1);
  if (beam_width > 1 && !uses_beams)
    fields["n"].refuse("1 without use_beam_search, as there is one transcript");
  return {.file = file->content,
          .translate = translates,
          .language = std::string(fields["language"].text()),
          .prompt = std::string(fields["prompt"].text()),
          .timestamps = timed,
          .segment_scores = format == "verbose_json",
          .sampling = {.temperature = uses_beams ? std::nullopt : temperature,
                       .top_k = fields["top_k"].integer(-1),
                       .top_p = fields["top_p"].number(1e-6, 1),
                       .min_p = fields["min_p"].number(0, 1),
                       .presence_penalty = fields["presence_penalty"].number(-2, 2),
                       .frequency_penalty = fields["frequency_penalty"].number(-2, 2),
                       .repetition_penalty = fields["repetition_penalty"].number(0.001, 1000),
                       .seed = fields["seed"].integer(),
                       .max_tokens = fields["max_completion_tokens"].integer(1)},
          .beam_width = beam_width,
          .length_penalty = fields["length_penalty"].number(-1e30, 1e30).value_or(1)};
}

SpeechWriter::SpeechWriter(const Field& fields, const Context& context, const TranscriptionRequest& speech)
    : model_(context.model),
      format_(read_format(fields)),
      streams_(fields["stream"].boolean().value_or(false)),
      includes_usage_(fields["stream_include_usage"].boolean().value_or(false) || context.force_usage),
      continuous_usage_(fields["stream_continuous_usage_stats"].boolean().value_or(false) && includes_usage_),
      translates_(speech.translate),
      temperature_(speech.sampling.temperature.value_or(0)) {}

std::string_view SpeechWriter::content_type() const {
  if (format_.ends_with("json")) return "application/json";
  return format_ == "vtt" ? "text/vtt; charset=utf-8" : "text/plain; charset=utf-8";
}

json::object SpeechWriter::chunk(json::array choices, const TranscriptionOutput& output) const {
  const bool has_usage = continuous_usage_ || choices.empty();
  json::object data{{"id", (translates_ ? "trsl-" : "trsc-") + id_},
                    {"object", translates_ ? "translation.chunk" : "transcription.chunk"},
                    {"created", created_},
                    {"model", model_},
                    {"choices", std::move(choices)}};
  if (has_usage) {
    data["usage"] = {{"prompt_tokens", output.prompt_tokens},
                     {"completion_tokens", output.output_tokens},
                     {"total_tokens", output.prompt_tokens + output.output_tokens}};
  }
  return data;
}

// An event has vLLM's fields and OpenAI's, so that clients of either can read it.
std::string SpeechWriter::add(std::string_view text, const TranscriptionOutput& so_far) {
  text_ += text;
  if (!streams_) return {};
  json::object data = chunk(choice(text, nullptr), so_far);
  data.insert({{"type", "transcript.text.delta"}, {"delta", text}});
  return event(data);
}

json::object SpeechWriter::verbose(const TranscriptionOutput& output) const {
  json::array segments;
  for (const TranscriptionSegment& segment : output.segments) {
    segments.push_back({{"id", segments.size()},
                        {"seek", segment.seek},
                        {"start", segment.start},
                        {"end", segment.end},
                        {"text", segment.text},
                        {"tokens", json::array(segment.tokens.begin(), segment.tokens.end())},
                        {"temperature", shortest_double(temperature_)},
                        {"avg_logprob", segment.avg_logprob},
                        {"compression_ratio", segment.compression_ratio},
                        {"no_speech_prob", segment.no_speech_prob}});
  }
  return {{"task", translates_ ? "translate" : "transcribe"},
          {"language", output.language},
          {"duration", output.seconds},
          {"segments", std::move(segments)}};
}

std::string SpeechWriter::end(const TranscriptionOutput& output) const {
  if (streams_) {
    json::object last = chunk(choice("", output.truncated ? "length" : "stop"), output);
    last.insert({{"type", "transcript.text.done"}, {"text", text_}});
    return event(last).append(includes_usage_ ? event(chunk({}, output)) : "").append(kDone);
  }
  if (format_ == "text") return std::string(trimmed(text_)) + "\n";
  if (format_ == "srt" || format_ == "vtt") return subtitles(output, format_ == "vtt");
  json::object reply = format_ == "json" ? json::object() : verbose(output);
  reply["text"] = text_;
  reply["usage"] = {{"type", "duration"}, {"seconds", static_cast<int>(std::ceil(output.seconds))}};
  return to_json(std::move(reply));
}

std::string SpeechWriter::fail(const std::string& error) const {
  const json::object body = error_body(Protocol::kOpenAi, {500, error});
  return streams_ ? event(body).append(kDone) : to_json(body);
}

}  // namespace sluice::api
