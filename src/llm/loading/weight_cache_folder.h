// The folder of --weight-cache-dir: entries that are checked, written atomically and held to a total size.
#pragma once

#include <filesystem>
#include <string>

#include "engine/kv_cache/digest.h"
#include "executor/weight_cache.h"

namespace sluice::llm {

// An entry's name is its key, and a hash of the key and the content. So one that is damaged or misnamed does
// not verify. Several processes may share the folder. Methods throw std::runtime_error.
class WeightCacheFolder {
 public:
  // While one process holds it, others wait for its entry rather than pack the same weights.
  class Lock {
   public:
    explicit Lock(const WeightCacheFolder& folder);
    ~Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

   private:
    int descriptor_;
  };

  WeightCacheFolder(std::filesystem::path path, uint64_t max_bytes);

  // Of any file's content. The folder remembers it for as long as the file's inode, size and dates stay.
  engine::Digest digest_of(const std::filesystem::path& file) const;

  // It has no storage if there is no sound entry.
  Tensor find(const engine::Digest& key, size_t bytes) const;
  // These two need the lock. The first removes the key's entries, and others that were used longest ago.
  void make_room(const engine::Digest& key, size_t bytes) const;
  void store(const engine::Digest& key, const WeightCache::Parts& parts) const;

 private:
  struct Stamp;

  std::filesystem::path record_of(const Stamp& stamp) const;
  void remember(const Stamp& stamp, const engine::Digest& digest) const;

  std::filesystem::path path_;
  uint64_t max_bytes_;
};

}  // namespace sluice::llm
