// OpenAI's POST /v1/audio/transcriptions and /v1/audio/translations.
#pragma once

#include <span>

#include "api/field.h"
#include "api/form.h"
#include "api/writer.h"
#include "sluice/speech.h"

namespace sluice::api {

// The form's settings as JSON, so that they are read and refused as in any other request.
json::object speech_fields(std::span<const FormPart> form);

// The result refers to the form's file.
TranscriptionRequest read_speech(const Field& fields, std::span<const FormPart> form, bool translates);

class SpeechWriter {
 public:
  SpeechWriter(const Field& fields, const Context& context, const TranscriptionRequest& speech);

  bool streams() const { return streams_; }
  std::string_view content_type() const;  // of a whole reply

  // Each gives bytes of the reply, perhaps none.
  std::string add(std::string_view text, const TranscriptionOutput& so_far);
  std::string end(const TranscriptionOutput& output) const;
  std::string fail(const std::string& error) const;

 private:
  json::object chunk(json::array choices, const TranscriptionOutput& output) const;
  json::object verbose(const TranscriptionOutput& output) const;

  std::string model_;
  std::string format_;
  bool streams_;
  bool includes_usage_;
  bool continuous_usage_;
  bool translates_;
  float temperature_;
  std::string id_ = random_id();
  int64_t created_ = unix_seconds();
  std::string text_;
};

}  // namespace sluice::api
