// One revision of a hub repository, and its place in the cache that huggingface_hub also uses.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "hub/hub_api.h"

namespace sluice::hub {

class Repository {
 public:
  // Lists the revision's files on the hub. Offline, or if that fails, it lists the cached snapshot.
  Repository(std::string id, HubOptions options);

  const std::vector<std::string>& files() const { return listing_.files; }
  std::filesystem::path folder() const { return root_ / "snapshots" / listing_.commit; }
  // Why `files` has only what is cached; empty if the hub listed them.
  const std::string& offline_cause() const { return offline_cause_; }

  // Puts one of `files` in `folder`, unless it is there.
  void fetch(const std::string& name) const;
  // Points refs/REVISION at this commit. Call it last, so that an interrupted update keeps the old snapshot.
  void record_revision() const;

 private:
  std::string cached_commit() const;
  void list_cached();

  HubApi hub_;
  std::filesystem::path root_;
  Listing listing_;
  std::string offline_cause_;
};

}  // namespace sluice::hub
