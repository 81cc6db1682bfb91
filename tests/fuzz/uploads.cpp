// What a client uploads, tried as a form, an image and a sound. The decoders themselves are the system's
// libraries, which have no sanitizer in them.
#include <algorithm>
#include <cmath>

#include "api/form.h"
#include "fuzz/fuzz.h"
#include "media/audio.h"
#include "media/image.h"
#include "media/mel.h"
#include "sluice/error.h"

using namespace sluice;

namespace {

template <typename Refusal, typename Body>
void unless_refused(const Body& body) {
  try {
    body();
  } catch (const Refusal& refusal) {
    fuzz::require(*refusal.what() != '\0', "a refusal gives its reason");
  }
}

}  // namespace

// libsndfile 1.2.0 loses these when it refuses an Ogg file, and gives no way to free them.
extern "C" const char*
__lsan_default_suppressions() {  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)
  return "leak:libvorbis";
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view file = fuzz::as_text(data, size);
  unless_refused<RequestError>([&] {
    for (const api::FormPart& part : api::parse_form("multipart/form-data; boundary=cut", file))
      fuzz::require(file.find(part.content) != file.npos, "a part holds bytes of its body");
  });
  unless_refused<media::BadMedia>([&] {
    const media::Pixels pixels = media::decode_image(file);
    fuzz::require(!pixels.rgb.empty() && std::ssize(pixels.rgb) == int64_t{3} * pixels.height * pixels.width,
                  "an image has its stated size");
    if (pixels.rgb.size() < 1 << 16) media::resized(pixels, 7, 12);
  });
  unless_refused<media::BadMedia>([&] {
    const std::vector<float> samples = media::decode_audio(file, media::kSpeechRate, 1);
    const std::vector<float> bands = media::log_mel(samples, 80, 2);
    fuzz::require(std::ranges::all_of(bands, [](float value) { return std::isfinite(value); }),
                  "a spectrogram is finite");
  });
  return 0;
}
