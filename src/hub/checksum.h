// Checks a downloaded file against its ETag, which on the hub is a hash of its contents.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace sluice::hub {

bool is_hex(std::string_view text, size_t digits);  // in lower case

// An ETag that is no hash, as from some mirrors, matches any file.
bool matches_etag(const std::filesystem::path& file, const std::string& etag);

}  // namespace sluice::hub
