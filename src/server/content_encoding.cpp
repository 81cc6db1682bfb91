#include "server/content_encoding.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <climits>
#include <memory>
#include <new>

#include "sluice/error.h"

namespace sluice::server {
namespace {

using Buffer = std::array<char, 1 << 15>;

[[noreturn]] void refuse(const std::string& format, const char* cause) {
  throw RequestError("", "the body is not valid " + format + " data, as its Content-Encoding says: " +
                             (cause != nullptr ? cause : "it ends too soon"));
}

std::optional<std::string> gunzip(std::string_view body, size_t limit) {
  constexpr int kGzipOrZlibHeader = 32;
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + kGzipOrZlibHeader) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> owner(&stream, inflateEnd);
  stream.next_in = reinterpret_cast<const Bytef*>(body.data());
  stream.avail_in = static_cast<uInt>(std::min<size_t>(body.size(), UINT_MAX));
  std::string plain;
  Buffer buffer;
  while (true) {
    stream.next_out = reinterpret_cast<Bytef*>(buffer.data());
    stream.avail_out = buffer.size();
    const int status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END) refuse("gzip", stream.msg);
    if (plain.append(buffer.data(), buffer.size() - stream.avail_out).size() > limit) return std::nullopt;
    if (status != Z_STREAM_END) continue;
    if (stream.avail_in == 0) return plain;
    inflateReset(&stream);  // a gzip file may have several members
  }
}

std::optional<std::string> unzstd(std::string_view body, size_t limit) {
  const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(), ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  ZSTD_inBuffer input{body.data(), body.size(), 0};
  std::string plain;
  Buffer buffer;
  while (true) {
    ZSTD_outBuffer output{buffer.data(), buffer.size(), 0};
    const size_t left = ZSTD_decompressStream(context.get(), &output, &input);
    if (ZSTD_isError(left) != 0) refuse("zstd", ZSTD_getErrorName(left));
    if (plain.append(buffer.data(), output.pos).size() > limit) return std::nullopt;
    if (input.pos < input.size) continue;
    if (left == 0) return plain;
    if (output.pos < output.size) refuse("zstd", nullptr);
  }
}

}  // namespace

std::optional<ContentEncoding> parse_content_encoding(std::string_view header) {
  std::string name(header);
  std::ranges::transform(name, name.begin(), [](unsigned char sign) { return std::tolower(sign); });
  if (name.empty() || name == "identity") return ContentEncoding::kIdentity;
  if (name == "gzip" || name == "x-gzip" || name == "deflate") return ContentEncoding::kGzip;
  return name == "zstd" ? std::optional(ContentEncoding::kZstd) : std::nullopt;
}

std::optional<std::string> decompress(ContentEncoding encoding, std::string_view body, size_t limit) {
  return encoding == ContentEncoding::kZstd ? unzstd(body, limit) : gunzip(body, limit);
}

}  // namespace sluice::server
