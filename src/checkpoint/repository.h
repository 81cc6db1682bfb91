// One revision of a hub repository, and its place in the cache that huggingface_hub also uses.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/hub.h"
#include "net/http.h"

namespace sluice::checkpoint {

bool is_repository_id(std::string_view text);

class Repository {
 public:
  // Asks the hub what the revision holds. If it may not or cannot, the cached copy stands in.
  Repository(std::string id, HubOptions options);

  const std::vector<std::string>& files() const { return files_; }
  std::filesystem::path folder() const { return root_ / "snapshots" / commit_; }
  // Why `files` has only what is cached; empty if the hub listed them.
  const std::string& offline_cause() const { return offline_cause_; }

  // Puts one of `files` in `folder`, unless it is there.
  void fetch(const std::string& name) const;
  // Points the revision's name at this commit. It comes last, so that a broken update leaves the old copy.
  void record_revision() const;

 private:
  net::Request request(const std::string& path) const;
  void list_remote(bool has_copy);
  void list_cached();
  void fetch_blob(const std::string& name) const;
  [[noreturn]] void throw_refusal(const std::string& what, const net::Response& response) const;
  [[noreturn]] void throw_unreachable(const std::string& what, const net::ConnectionError& error) const;

  std::string id_;
  HubOptions options_;
  std::filesystem::path root_;
  std::string commit_;
  std::vector<std::string> files_;
  std::string offline_cause_;
};

}  // namespace sluice::checkpoint
