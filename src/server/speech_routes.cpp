// The routes that transcribe speech.
#include "api/speech.h"
#include "llm/speech/transcriber.h"
#include "server/body.h"
#include "server/outbox.h"

namespace sluice::server {
namespace {

template <bool kTranslates>
HttpResponse transcribe(const RouteContext& http) {
  const std::string bytes = std::exchange(http.request.body, {});
  const std::vector<api::FormPart> form = api::parse_form(http.request.header("content-type"), bytes);
  const Body body(http, api::speech_fields(form));
  const TranscriptionRequest speech = api::read_speech(body.field, form, kTranslates);
  body.admit();

  const auto writer = std::make_shared<api::SpeechWriter>(body.field, body.context, speech);
  const auto outbox = std::make_shared<Outbox>();
  const auto on_text = [=](std::string_view text, const TranscriptionOutput& so_far) {
    if (const std::string event = writer->add(text, so_far); !event.empty()) outbox->write(event);
  };
  const auto on_end = [=, record = http.request.record](const TranscriptionOutput& output,
                                                        const std::string& error) {
    record->set_reason(error);
    outbox->end(error.empty() ? writer->end(output) : writer->fail(error), error.empty() ? 200 : 500);
  };
  return {.content_type = writer->streams() ? kEventStreamType : writer->content_type(),
          .producer = Outbox::producer(
              outbox, http.serving.async_llm().transcriber().start(speech, {on_text, on_end}))};
}

}  // namespace

std::vector<Route> speech_routes() {
  return {
      {"POST", "/v1/audio/transcriptions", AccessLevel::kUser, false, transcribe<false>,
       "The text of a sound file", Capability::kTranscribe},
      {"POST", "/v1/audio/translations", AccessLevel::kUser, false, transcribe<true>, "The same, in English",
       Capability::kTranscribe},
  };
}

}  // namespace sluice::server
