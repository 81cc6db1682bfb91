#include "media/audio.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <string>

namespace sluice::media {
namespace {

constexpr int kMinSampleRate = 1000;
constexpr int kMaxSampleRate = 768000;
constexpr int kBlockFrames = 4096;
// Bounds the decoding work per allowed second, since silence in many channels compresses to very few bytes.
constexpr int64_t kMaxSamplesPerSecond = int64_t{48000} * 8;
// Float files may hold anything, and the square of this is still finite.
constexpr float kMaxAmplitude = 1e6F;

struct Source {
  std::string_view bytes;
  sf_count_t position = 0;

  static Source& of(void* source) { return *static_cast<Source*>(source); }
  static sf_count_t length(void* source) { return std::ssize(of(source).bytes); }
  static sf_count_t tell(void* source) { return of(source).position; }

  static sf_count_t seek(sf_count_t offset, int from, void* source) {
    const sf_count_t size = length(source);
    const sf_count_t start = from == SEEK_SET ? 0 : from == SEEK_CUR ? tell(source) : size;
    return of(source).position = start + std::clamp(offset, -start, size - start);
  }

  static sf_count_t read(void* out, sf_count_t wanted, void* source) {
    const sf_count_t count = std::clamp<sf_count_t>(wanted, 0, length(source) - tell(source));
    if (count > 0) std::memcpy(out, of(source).bytes.data() + tell(source), count);
    of(source).position += count;
    return count;
  }
};

class Resampler {
 public:
  Resampler(int from, int to)
      : handle_(from == to ? nullptr : soxr_create(from, to, 1, nullptr, nullptr, nullptr, nullptr),
                soxr_delete) {
    if (from != to && !handle_)
      throw BadMedia("has a rate that cannot be converted: " + std::to_string(from));
  }

  // An empty `input` flushes the resampler.
  void add(std::span<const float> input, std::vector<float>& output) {
    if (!handle_) {
      output.insert(output.end(), input.begin(), input.end());
      return;
    }
    for (size_t made = 1; made > 0 || !input.empty();) {
      size_t used = 0;
      output.resize(output.size() + kBlockFrames);
      if (const char* error = soxr_process(handle_.get(), input.data(), input.size(), &used,
                                           &output.back() + 1 - kBlockFrames, kBlockFrames, &made)) {
        throw std::runtime_error(error);
      }
      output.resize(output.size() - kBlockFrames + made);
      input = input.subspan(used);
    }
  }

 private:
  std::unique_ptr<soxr, decltype(&soxr_delete)> handle_;
};

// libsndfile has parsers for some thirty kinds of file, most of them rare and little tested. Checking the
// magic bytes first keeps untrusted input away from those.
bool looks_supported(std::string_view file) {
  constexpr size_t kTagHeaderBytes = 10;
  while (file.starts_with("ID3") && file.size() >= kTagHeaderBytes) {
    size_t length = 0;
    for (const char byte : file.substr(6, 4)) length = length << 7 | (byte & 0x7f);
    file.remove_prefix(std::min(file.size(), kTagHeaderBytes + length));
  }
  const bool is_mpeg = file.size() >= 2 && file[0] == '\xFF' && (file[1] & 0xe0) == 0xe0;
  return is_mpeg || std::ranges::any_of(std::array{"RIFF", "RF64", "fLaC", "OggS"},
                                        [&](const char* magic) { return file.starts_with(magic); });
}

void check_codec(const SF_INFO& info) {
  constexpr std::array<int, 14> kCodecs = {
      SF_FORMAT_PCM_S8,        SF_FORMAT_PCM_U8,        SF_FORMAT_PCM_16, SF_FORMAT_PCM_24,
      SF_FORMAT_PCM_32,        SF_FORMAT_FLOAT,         SF_FORMAT_DOUBLE, SF_FORMAT_ULAW,
      SF_FORMAT_ALAW,          SF_FORMAT_VORBIS,        SF_FORMAT_OPUS,   SF_FORMAT_MPEG_LAYER_I,
      SF_FORMAT_MPEG_LAYER_II, SF_FORMAT_MPEG_LAYER_III};
  SF_FORMAT_INFO codec{.format = info.format & SF_FORMAT_SUBMASK};
  if (std::ranges::count(kCodecs, codec.format) > 0) return;
  sf_command(nullptr, SFC_GET_FORMAT_INFO, &codec, sizeof codec);
  throw BadMedia(std::string("is encoded as ") + (codec.name != nullptr ? codec.name : "something rare") +
                 ", which is not read; convert it to PCM");
}

void check_length(const SF_INFO& info, sf_count_t frames, int max_seconds) {
  if (frames > int64_t{max_seconds} * info.samplerate) {
    throw BadMedia("holds at least " + std::to_string(frames / info.samplerate) +
                   " seconds, but the limit (--max-audio-seconds) is " + std::to_string(max_seconds));
  }
  if (frames > max_seconds * kMaxSamplesPerSecond / info.channels) {
    throw BadMedia("is too long for its " + std::to_string(info.channels) + " channels at " +
                   std::to_string(info.samplerate) + " Hz; mix it down");
  }
}

}  // namespace

std::vector<float> decode_audio(std::string_view file, int rate, int max_seconds) {
  Source source{file};
  SF_VIRTUAL_IO access{Source::length, Source::seek, Source::read, nullptr, Source::tell};
  SF_INFO info{};
  const std::unique_ptr<SNDFILE, decltype(&sf_close)> sound(
      looks_supported(file) ? sf_open_virtual(&access, SFM_READ, &info, &source) : nullptr, sf_close);
  if (!sound) throw BadMedia("is damaged, or is not wav, flac, mp3 or ogg audio");
  check_codec(info);
  if (info.samplerate < kMinSampleRate || info.samplerate > kMaxSampleRate) {
    throw BadMedia("has " + std::to_string(info.samplerate) + " samples a second, but must have " +
                   std::to_string(kMinSampleRate) + " to " + std::to_string(kMaxSampleRate));
  }
  // A file that was written as a stream does not know its length.
  if (info.frames != SF_COUNT_MAX) check_length(info, info.frames, max_seconds);

  Resampler resampler(info.samplerate, rate);
  std::vector<float> block(static_cast<size_t>(kBlockFrames) * info.channels);
  std::vector<float> samples;
  sf_count_t total = 0;
  while (const sf_count_t frames = sf_readf_float(sound.get(), block.data(), kBlockFrames)) {
    if (sf_error(sound.get()) != SF_ERR_NO_ERROR) break;
    check_length(info, total += frames, max_seconds);
    for (sf_count_t frame = 0; frame < frames; ++frame) {
      const float* channels = &block[frame * info.channels];
      block[frame] = std::accumulate(channels, channels + info.channels, 0.0F) / info.channels;
      if (!(std::abs(block[frame]) <= kMaxAmplitude))
        throw BadMedia("is damaged: it holds the sample " + std::to_string(block[frame]));
    }
    resampler.add(std::span(block).first(frames), samples);
  }
  if (sf_error(sound.get()) != SF_ERR_NO_ERROR)
    throw BadMedia("is damaged after " + std::to_string(total / info.samplerate) + " seconds");
  resampler.add({}, samples);
  if (samples.empty()) throw BadMedia("holds no sound");
  return samples;
}

}  // namespace sluice::media
