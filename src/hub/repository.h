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
  // Likewise, several at once. After a failure, those under way are finished and no other is begun.
  void fetch(const std::vector<std::string>& names) const;
  // False if HubOptions::approve refuses those of `weights` that are missing. It is shown the file or folder
  // `model`, which is relative to `folder`.
  bool approves(const std::vector<std::string>& weights, const std::string& model) const;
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
