// The hub's HTTP API for one repository. A request that fails throws ModelUnavailable.
#pragma once

#include <string>
#include <vector>

#include "hub/download.h"
#include "hub/hub.h"

namespace sluice::hub {

// The hub knows the repository, and has no such branch, tag or commit.
class UnknownRevision : public ModelUnavailable {
 public:
  using ModelUnavailable::ModelUnavailable;
};

struct Listing {
  std::string commit;
  std::vector<std::string> files;  // relative paths, checked against path traversal
};

class HubApi {
 public:
  // Throws std::runtime_error for a malformed id or revision.
  HubApi(std::string id, HubOptions options);

  const std::string& id() const { return id_; }
  const HubOptions& options() const { return options_; }

  // With a cached copy to fall back on, it uses a short timeout and does not retry.
  Listing list(bool is_cached) const;
  // The result's ETag is safe to use as a file name.
  RemoteFile file_metadata(const std::string& commit, const std::string& name) const;
  void fetch(const RemoteFile& file, const std::filesystem::path& target) const;
  // Appends to `start`, the file's first bytes, until it has `length`. Retries only once.
  void fetch_start(const RemoteFile& file, size_t length, std::string& start) const;

 private:
  net::Request request(const std::string& path, int timeout_seconds) const;
  net::Response send_with_retries(const net::Request& request, const std::string& what) const;
  std::string remedy(const net::Response& refusal) const;
  [[noreturn]] void throw_http_error(const std::string& what, const net::Response& response) const;
  [[noreturn]] void throw_unreachable(const std::string& what, const net::ConnectionError& error) const;
  [[noreturn]] void throw_bad_endpoint(const std::string& symptom) const;

  std::string id_;
  HubOptions options_;
};

}  // namespace sluice::hub
