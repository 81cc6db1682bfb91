// What the hub says about one repository. Everything here throws ModelUnavailable when it will not say.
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
  std::vector<std::string> files;  // each stays inside a folder that it is joined to
};

class HubApi {
 public:
  // Throws std::runtime_error for a malformed id or revision.
  HubApi(std::string id, HubOptions options);

  const std::string& id() const { return id_; }
  const HubOptions& options() const { return options_; }

  // With a copy at hand, it gives up soon.
  Listing list(bool has_copy) const;
  // The ETag is fit to be a file's name.
  RemoteFile describe(const std::string& commit, const std::string& name) const;
  void fetch(const RemoteFile& file, const std::filesystem::path& target) const;

 private:
  net::Request request(const std::string& path, int timeout_seconds) const;
  net::Response send_patiently(const net::Request& request, const std::string& what) const;
  std::string remedy(const net::Response& refusal) const;
  [[noreturn]] void throw_refusal(const std::string& what, const net::Response& response) const;
  [[noreturn]] void throw_unreachable(const std::string& what, const net::ConnectionError& error) const;
  [[noreturn]] void throw_no_hub(const std::string& sign) const;

  std::string id_;
  HubOptions options_;
};

}  // namespace sluice::hub
