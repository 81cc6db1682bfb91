// Fetches one large file so that no interruption, even kill -9, costs more than the bytes in flight.
#pragma once

#include <filesystem>
#include <system_error>

#include "hub/hub_options.h"
#include "net/http.h"

namespace sluice::hub {

struct RemoteFile {
  net::Request request;
  std::string name;  // for messages
  std::string etag;
  std::optional<uint64_t> size;  // without it, every attempt starts from the first byte
};

// Resumes from TARGET.incomplete, and renames that once it is complete and verified. The caller must hold
// the blob's lock. Returns the response if it is an HTTP error. Throws net::ConnectionError after several
// attempts in a row without progress.
std::optional<net::Response> download(const RemoteFile& file, const std::filesystem::path& target,
                                      const HubOptions& options);

[[noreturn]] void throw_unwritable(const std::filesystem::path& file, const std::error_code& cause);

}  // namespace sluice::hub
