#include "media/audio.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <string>

namespace sluice::media {
namespace {

constexpr int kLowestRate = 1000;
constexpr int kHighestRate = 768000;
constexpr int kBlockFrames = 4096;
// What a file may hold for each second that is allowed. Silence in many channels packs into very few bytes.
constexpr int64_t kMostSamplesASecond = int64_t{48000} * 8;
// Float files may hold anything, and the square of this is still finite.
constexpr float kLoudest = 1e6F;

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

  // An `input` with no data gives what is still held back.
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

void check_length(const SF_INFO& info, sf_count_t frames, int max_seconds) {
  if (frames > int64_t{max_seconds} * info.samplerate) {
    throw BadMedia("holds at least " + std::to_string(frames / info.samplerate) +
                   " seconds, but the limit (--max-audio-seconds) is " + std::to_string(max_seconds));
  }
  if (frames > max_seconds * kMostSamplesASecond / info.channels) {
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
      sf_open_virtual(&access, SFM_READ, &info, &source), sf_close);
  if (!sound) throw BadMedia("is damaged, or is not wav, flac, mp3 or ogg audio");
  if (info.samplerate < kLowestRate || info.samplerate > kHighestRate) {
    throw BadMedia("has " + std::to_string(info.samplerate) + " samples a second, but must have " +
                   std::to_string(kLowestRate) + " to " + std::to_string(kHighestRate));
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
      if (!(std::abs(block[frame]) <= kLoudest))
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
