#include "media/audio.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>

#include "media/container.h"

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

// Downmixes and resamples blocks of frames, within the limits.
class Mixer {
 public:
  Mixer(int channels, int from_rate, int to_rate, int max_seconds)
      : channels_(channels),
        rate_(checked(from_rate)),
        max_seconds_(max_seconds),
        resampler_(from_rate, to_rate) {}

  bool takes(int channels, int rate) const { return channels == channels_ && rate == rate_; }
  int64_t seconds() const { return frames_ / rate_; }

  void check_length(int64_t frames) const {
    if (frames > int64_t{max_seconds_} * rate_) {
      throw BadMedia("holds at least " + std::to_string(frames / rate_) +
                     " seconds, but the limit (--max-audio-seconds) is " + std::to_string(max_seconds_));
    }
    if (frames > max_seconds_ * kMaxSamplesPerSecond / channels_) {
      throw BadMedia("is too long for its " + std::to_string(channels_) + " channels at " +
                     std::to_string(rate_) + " Hz; mix it down");
    }
  }

  // Changes `block`.
  void add(std::span<float> block) {
    const size_t frames = block.size() / channels_;
    if (frames == 0) return;
    check_length(frames_ += static_cast<int64_t>(frames));
    for (size_t frame = 0; frame < frames; ++frame) {
      const float* channels = &block[frame * channels_];
      block[frame] = std::accumulate(channels, channels + channels_, 0.0F) / channels_;
      if (!(std::abs(block[frame]) <= kMaxAmplitude))
        throw BadMedia("is damaged: it holds the sample " + std::to_string(block[frame]));
    }
    resampler_.add(block.first(frames), samples_);
  }

  std::vector<float> finish() {
    resampler_.add({}, samples_);
    return std::move(samples_);
  }

 private:
  static int checked(int rate) {
    if (rate >= kMinSampleRate && rate <= kMaxSampleRate) return rate;
    throw BadMedia("has " + std::to_string(rate) + " samples a second, but must have " +
                   std::to_string(kMinSampleRate) + " to " + std::to_string(kMaxSampleRate));
  }

  int channels_;
  int rate_;
  int max_seconds_;
  Resampler resampler_;
  int64_t frames_ = 0;
  std::vector<float> samples_;
};

// A wav that was written to a pipe gives its sizes as 0, or as the largest number. libsndfile knows only the
// second form, so this is a copy in that form, or else empty.
std::string with_open_sizes(std::string_view file) {
  constexpr size_t kHeaderBytes = 8;
  constexpr std::string_view kOpen = "\xFF\xFF\xFF\xFF";
  for (size_t at = 12; file.starts_with("RIFF") && at + kHeaderBytes < file.size();) {
    uint32_t size = 0;
    std::memcpy(&size, &file[at + 4], sizeof size);
    if (file.substr(at, 4) == "data") {
      uint32_t riff_size = 0;
      std::memcpy(&riff_size, &file[4], sizeof riff_size);
      // An empty sound with other chunks after it has its true length in the first size.
      if (size != 0 || riff_size + kHeaderBytes == file.size()) break;
      return std::string(file).replace(4, 4, kOpen).replace(at + 4, 4, kOpen);
    }
    at += kHeaderBytes + size + size % 2;
  }
  return {};
}

std::vector<float> read_sound_file(std::string_view file, int rate, int max_seconds) {
  const std::string mended = with_open_sizes(file);
  Source source{mended.empty() ? file : mended};
  SF_VIRTUAL_IO access{Source::length, Source::seek, Source::read, nullptr, Source::tell};
  SF_INFO info{};
  const std::unique_ptr<SNDFILE, decltype(&sf_close)> sound(
      looks_supported(file) ? sf_open_virtual(&access, SFM_READ, &info, &source) : nullptr, sf_close);
  if (!sound) throw BadMedia("is damaged, or is not wav, flac, mp3, ogg, webm or m4a audio");
  check_codec(info);
  Mixer mixer(info.channels, info.samplerate, rate, max_seconds);
  // A file that was written as a stream does not know its length.
  if (info.frames != SF_COUNT_MAX) mixer.check_length(info.frames);

  std::vector<float> block(static_cast<size_t>(kBlockFrames) * info.channels);
  while (const sf_count_t frames = sf_readf_float(sound.get(), block.data(), kBlockFrames)) {
    if (sf_error(sound.get()) != SF_ERR_NO_ERROR) break;
    mixer.add(std::span(block).first(frames * info.channels));
  }
  if (sf_error(sound.get()) != SF_ERR_NO_ERROR)
    throw BadMedia("is damaged after " + std::to_string(mixer.seconds()) + " seconds");
  return mixer.finish();
}

std::vector<float> read_container(std::string_view file, int rate, int max_seconds) {
  std::optional<Mixer> mixer;
  decode_container(file, [&](std::span<float> block, int channels, int own_rate) {
    if (!mixer) mixer.emplace(std::max(channels, 1), own_rate, rate, max_seconds);
    if (!mixer->takes(channels, own_rate))
      throw BadMedia("changes its rate or its channels after " + std::to_string(mixer->seconds()) +
                     " seconds");
    mixer->add(block);
  });
  return mixer ? mixer->finish() : std::vector<float>();
}

}  // namespace

std::vector<float> decode_audio(std::string_view file, int rate, int max_seconds) {
  std::vector<float> samples =
      (is_webm_or_mp4(file) ? read_container : read_sound_file)(file, rate, max_seconds);
  if (samples.empty()) throw BadMedia("holds no sound");
  return samples;
}

}  // namespace sluice::media
