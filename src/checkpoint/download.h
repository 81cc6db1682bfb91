// Fetches one large file so that no interruption, even kill -9, costs more than the bytes in flight.
#pragma once

#include <filesystem>

#include "checkpoint/hub.h"
#include "net/http.h"

namespace sluice::checkpoint {

struct Download {
  net::Request request;
  std::string name;  // for messages
  uint64_t size = 0;
  std::string sha256;  // in hex; empty if unknown
  std::filesystem::path target;
  std::filesystem::path lock;  // keeps other processes that share the cache from writing at once
};

// Resumes from TARGET.incomplete, and renames that once it is whole and checked. Returns the answer if the
// server refused. Throws net::ConnectionError when several attempts in a row got no further.
std::optional<net::Response> download(const Download& file, const ProgressHandler& on_progress);

}  // namespace sluice::checkpoint
