#include "media/container.h"

#include <dlfcn.h>

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
}

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "media/error.h"

namespace sluice::media {
namespace {

constexpr std::string_view kWebmMagic = "\x1A\x45\xDF\xA3";
constexpr int kBufferBytes = 1 << 15;
// FFmpeg has hundreds of decoders. Untrusted input reaches only these.
constexpr const char* kCodecs = "aac,opus,vorbis,mp3,mp3float,flac,alac,pcm_s16le,pcm_s16be,pcm_f32le";

// libavformat brings libavcodec and libavutil with it.
void* find(const char* name) {
  static void* const library = dlopen("libavformat.so." AV_STRINGIFY(LIBAVFORMAT_VERSION_MAJOR), RTLD_NOW);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function != nullptr) return function;
  throw BadMedia("is webm or m4a, for which the server needs FFmpeg's libavformat" AV_STRINGIFY(
      LIBAVFORMAT_VERSION_MAJOR) "; install that, or send wav, flac, mp3 or ogg");
}

#define SLUICE_AV(name) \
  reinterpret_cast<decltype(&::name)>(find(#name))  // NOLINT(bugprone-macro-parentheses)

template <typename Object>
auto owned(Object* object, void (*release)(Object**)) {
  if (object == nullptr) throw std::bad_alloc();
  const auto deleter = [release](Object* same) { release(&same); };
  return std::unique_ptr<Object, decltype(deleter)>(object, deleter);
}

void check(int status) {
  if (status < 0) throw BadMedia("is damaged, or its audio is not AAC, Opus, Vorbis, MP3, FLAC, ALAC or PCM");
}

struct Source {
  std::string_view bytes;
  int64_t position = 0;

  static int read(void* state, uint8_t* out, int wanted) {
    Source& source = *static_cast<Source*>(state);
    const size_t count = source.bytes.copy(reinterpret_cast<char*>(out), wanted, source.position);
    source.position += static_cast<int64_t>(count);
    return count > 0 ? static_cast<int>(count) : AVERROR_EOF;
  }

  static int64_t seek(void* state, int64_t offset, int from) {
    Source& source = *static_cast<Source*>(state);
    if (from == AVSEEK_SIZE) return std::ssize(source.bytes);
    if (from != SEEK_SET || offset < 0 || offset > std::ssize(source.bytes)) return AVERROR(EINVAL);
    return source.position = offset;
  }
};

auto open_bytes(Source& source) {
  auto* buffer = static_cast<unsigned char*>(SLUICE_AV(av_malloc)(kBufferBytes));
  if (buffer == nullptr) throw std::bad_alloc();
  return owned<AVIOContext>(
      SLUICE_AV(avio_alloc_context)(buffer, kBufferBytes, 0, &source, Source::read, nullptr, Source::seek),
      [](AVIOContext** input) {
        SLUICE_AV(av_free)((*input)->buffer);
        SLUICE_AV(avio_context_free)(input);
      });
}

// The demuxer is named, and may open no other file, so a playlist or a reference leads nowhere.
auto open_demuxer(AVIOContext& input, const char* name) {
  AVFormatContext* format = SLUICE_AV(avformat_alloc_context)();
  if (format == nullptr) throw std::bad_alloc();
  format->pb = &input;
  format->io_open = [](AVFormatContext*, AVIOContext**, const char*, int, AVDictionary**) {
    return AVERROR(EPERM);
  };
  check(SLUICE_AV(avformat_open_input)(&format, "", SLUICE_AV(av_find_input_format)(name), nullptr));
  return owned(format, SLUICE_AV(avformat_close_input));
}

auto open_decoder(const AVStream& stream) {
  const AVCodec* codec = SLUICE_AV(avcodec_find_decoder)(stream.codecpar->codec_id);
  check(codec != nullptr ? 0 : -1);
  auto decoder = owned(SLUICE_AV(avcodec_alloc_context3)(codec), SLUICE_AV(avcodec_free_context));
  check(SLUICE_AV(avcodec_parameters_to_context)(decoder.get(), stream.codecpar));
  decoder->pkt_timebase = stream.time_base;
  decoder->codec_whitelist = SLUICE_AV(av_strdup)(kCodecs);
  check(SLUICE_AV(avcodec_open2)(decoder.get(), codec, nullptr));
  return decoder;
}

template <typename Sample>
void interleave(const AVFrame& frame, bool is_planar, float scale, std::vector<float>& samples) {
  const size_t channels = frame.ch_layout.nb_channels;
  samples.resize(channels * frame.nb_samples);
  for (size_t at = 0; at < samples.size(); ++at) {
    const auto* plane = reinterpret_cast<const Sample*>(frame.extended_data[is_planar ? at % channels : 0]);
    samples[at] = scale * static_cast<float>(plane[is_planar ? at / channels : at]);
  }
}

void to_floats(const AVFrame& frame, std::vector<float>& samples) {
  const int format = frame.format;
  if (format == AV_SAMPLE_FMT_FLT || format == AV_SAMPLE_FMT_FLTP)
    return interleave<float>(frame, format == AV_SAMPLE_FMT_FLTP, 1, samples);
  if (format == AV_SAMPLE_FMT_S16 || format == AV_SAMPLE_FMT_S16P)
    return interleave<int16_t>(frame, format == AV_SAMPLE_FMT_S16P, 0x1p-15F, samples);
  check(format == AV_SAMPLE_FMT_S32 || format == AV_SAMPLE_FMT_S32P ? 0 : -1);
  interleave<int32_t>(frame, format == AV_SAMPLE_FMT_S32P, 0x1p-31F, samples);
}

}  // namespace

bool is_webm_or_mp4(std::string_view file) {
  return file.starts_with(kWebmMagic) || (file.size() > 8 && file.substr(4, 4) == "ftyp");
}

void decode_container(std::string_view file, const SampleSink& sink) {
  [[maybe_unused]] static const bool is_quiet = (SLUICE_AV(av_log_set_level)(AV_LOG_QUIET), true);
  Source source{file};
  const auto input = open_bytes(source);
  const auto format = open_demuxer(*input, file.starts_with(kWebmMagic) ? "matroska" : "mp4");
  const AVStream* track = nullptr;
  for (AVStream* stream : std::span(format->streams, format->nb_streams)) {
    if (track == nullptr && stream->codecpar->codec_type == AVMEDIA_TYPE_AUDIO) track = stream;
    if (stream != track) stream->discard = AVDISCARD_ALL;
  }
  if (track == nullptr) throw BadMedia("holds no sound");
  const auto decoder = open_decoder(*track);
  const auto packet = owned(SLUICE_AV(av_packet_alloc)(), SLUICE_AV(av_packet_free));
  const auto frame = owned(SLUICE_AV(av_frame_alloc)(), SLUICE_AV(av_frame_free));

  const auto read_packet = SLUICE_AV(av_read_frame);
  const auto release_packet = SLUICE_AV(av_packet_unref);
  const auto send_packet = SLUICE_AV(avcodec_send_packet);
  const auto receive_frame = SLUICE_AV(avcodec_receive_frame);
  std::vector<float> samples;
  for (bool has_ended = false; !has_ended; release_packet(packet.get())) {
    const int status = read_packet(format.get(), packet.get());
    has_ended = status == AVERROR_EOF;
    if (!has_ended) check(status);
    if (!has_ended && (packet->stream_index != track->index || packet->size == 0)) continue;
    check(send_packet(decoder.get(), has_ended ? nullptr : packet.get()));
    for (int result = 0;
         (result = receive_frame(decoder.get(), frame.get())) != AVERROR(EAGAIN) && result != AVERROR_EOF;) {
      check(result);
      to_floats(*frame, samples);
      sink(samples, frame->ch_layout.nb_channels, frame->sample_rate);
    }
  }
}

}  // namespace sluice::media
