// The routes that write down speech.
#include "api/speech.h"
#include "server/body.h"
#include "server/outbox.h"
#include "service/speech/transcriber.h"

namespace sluice::server {
namespace {

template <bool kTranslates>
HttpResponse hear(const Exchange& exchange) {
  const std::string bytes = std::exchange(exchange.request.body, {});
  const std::vector<api::FormPart> form = api::parse_form(exchange.request.header("content-type"), bytes);
  const Body body(exchange, api::speech_fields(form));
  const TranscriptionRequest speech = api::read_speech(body.field, form, kTranslates);
  body.admit();

  const auto writer = std::make_shared<api::SpeechWriter>(body.field, body.context, speech);
  const auto outbox = std::make_shared<Outbox>();
  const auto on_text = [=](std::string_view text) {
    if (const std::string event = writer->add(text); !event.empty()) outbox->write(event);
  };
  const auto on_end = [=](const TranscriptionOutput& heard, const std::string& error) {
    outbox->end(error.empty() ? writer->end(heard) : writer->fail(error), error.empty() ? 200 : 500);
  };
  return {.content_type = writer->streams() ? kEventStreamType : writer->content_type(),
          .producer = Outbox::producer(
              outbox, exchange.serving.extras.transcriber->start(speech, {on_text, on_end}))};
}

}  // namespace

std::vector<Route> speech_routes() {
  return {
      {"POST", "/v1/audio/transcriptions", Audience::kUser, false, hear<false>, "The text of a sound file",
       Ability::kTranscribe},
      {"POST", "/v1/audio/translations", Audience::kUser, false, hear<true>, "The same, in English",
       Ability::kTranscribe},
  };
}

}  // namespace sluice::server
