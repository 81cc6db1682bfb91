// Request bodies that are compressed.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sluice::server {

enum class ContentEncoding { kIdentity, kGzip, kZstd };

// From a Content-Encoding header. Nothing if it is not supported.
std::optional<ContentEncoding> parse_content_encoding(std::string_view header);

// Nothing if it would be over `limit` bytes. Throws RequestError if it is damaged.
std::optional<std::string> decompress(ContentEncoding encoding, std::string_view body, size_t limit);

}  // namespace sluice::server
