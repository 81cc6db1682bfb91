#include "llm/multimodal/image_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/beast/core/detail/base64.hpp>
#include <fstream>

#include "base/log.h"
#include "llm/multimodal/addresses.h"
#include "net/http.h"
#include "sluice/error.h"
#include "text/utf8.h"

namespace sluice::llm {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr size_t kLargestFile = size_t{64} << 20;
constexpr size_t kMaxBytesInAll = size_t{256} << 20;
constexpr std::chrono::seconds kHopTime{10};
constexpr std::chrono::seconds kTimeInAll{30};
constexpr int kMaxRedirects = 3;

[[noreturn]] void refuse(const Image& image, std::string_view fault) {
  throw RequestError(image.field, fmt::format("{} is \"{}\", which {}", image.field,
                                              net::excerpt(image.url.substr(0, 100)), fault));
}

void check_size(const Image& image, size_t bytes) {
  if (bytes > kLargestFile) refuse(image, "is larger than the limit of 64 MiB");
}

std::string read_data(const Image& image) {
  namespace base64 = boost::beast::detail::base64;
  const size_t comma = image.url.find(',');
  if (comma == std::string::npos || !text::lower_case(image.url.substr(0, comma)).ends_with(";base64"))
    refuse(image, "is not of the form data:TYPE;base64,DATA");
  std::string letters = image.url.substr(comma + 1);
  std::erase_if(letters, [](char sign) { return sign == '\r' || sign == '\n' || sign == ' '; });
  letters.resize(letters.find_last_not_of('=') + 1);
  std::string bytes(base64::decoded_size(letters.size()) + 3, '\0');
  const auto [written, read] = base64::decode(bytes.data(), letters.data(), letters.size());
  if (read != letters.size()) refuse(image, "is not valid base64");
  bytes.resize(written);
  return bytes;
}

std::string read_local(const Image& image, const std::string& path, const fs::path& folder) {
  if (folder.empty()) refuse(image, "is a file, and the server has no --allowed-local-media-path");
  std::error_code error;
  const fs::path file = fs::canonical(path, error);
  // One answer for both, so that a client cannot learn which files exist elsewhere.
  const bool is_inside = !error && std::ranges::mismatch(folder, file).in1 == folder.end();
  if (!is_inside || !fs::is_regular_file(file, error))
    refuse(image, "is not a file under --allowed-local-media-path");
  const size_t size = fs::file_size(file, error);
  check_size(image, size);
  std::string bytes(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(bytes.data(), std::ssize(bytes)))
    refuse(image, "cannot be read");
  return bytes;
}

bool is_allowed(const net::Url& url, const MediaSources& sources) {
  return (url.scheme == "http" || url.scheme == "https") &&
         std::ranges::any_of(sources.domains, [&](const std::string& domain) {
           return text::lower_case(domain) == text::lower_case(url.host);
         });
}

std::string fetch(const Image& image, net::Url url, const MediaSources& sources, Clock::time_point deadline) {
  for (int redirects = 0;; ++redirects) {
    if (!is_allowed(url, sources)) {
      refuse(image, redirects == 0 ? "is not on a host in --allowed-media-domains"
                                   : "leads to a host that is not in --allowed-media-domains");
    }
    std::string bytes;
    const auto time = std::min(kHopTime, std::chrono::ceil<std::chrono::seconds>(deadline - Clock::now()));
    if (time.count() <= 0)
      refuse(image, fmt::format("was not reached in the {} seconds that a prompt's images have",
                                kTimeInAll.count()));
    net::Request request{
        .url = url.text, .follow_redirects = false, .total_seconds = static_cast<int>(time.count())};
    request.on_body = [&](const net::Response& /*response*/, std::string_view more) {
      check_size(image, bytes.append(more).size());
    };
    request.may_connect = [&](const std::string& address) {
      if (is_address_allowed(address, sources.domains)) return true;
      log::warning(
          fmt::format("{} is reached at the private address {}, which is not in --allowed-media-domains",
                      url.host, address));
      return false;
    };
    const net::Response response = net::send(request);
    if (response.ok()) return bytes;
    std::optional<net::Url> next = net::parse_url(response.header("location"), url.text);
    if (response.status / 100 != 3 || !next || redirects == kMaxRedirects)
      refuse(image, fmt::format("was answered with the status {}", response.status));
    url = std::move(*next);
  }
}

}  // namespace

ImageReader::ImageReader(const MediaSources& sources)
    : sources_(sources), deadline_(Clock::now() + kTimeInAll) {}

std::string ImageReader::read(const Image& image) {
  if (text::lower_case(text::to_valid_utf8(image.url.substr(0, 5))) == "data:") return read_data(image);
  const std::optional<net::Url> url = net::parse_url(image.url);
  if (!url) refuse(image, "is not a data:, file:, http: or https: URL");
  try {
    std::string file = url->scheme == "file" ? read_local(image, url->path, sources_.folder)
                                             : fetch(image, *url, sources_, deadline_);
    bytes_ += file.size();
    if (bytes_ > kMaxBytesInAll) refuse(image, "takes the prompt's images past the limit of 256 MiB in all");
    return file;
  } catch (const net::ConnectionError& error) {
    log::warning(fmt::format("an image was not fetched: {}", error.what()));
    refuse(image, "could not be fetched");
  }
}

}  // namespace sluice::llm
