#include "llm/loading/weight_cache.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>

#include <optional>
#include <utility>

#include "base/available_memory.h"
#include "base/log.h"
#include "llm/loading/fingerprint.h"
#include "llm/loading/model_files.h"
#include "llm/loading/weight_cache_folder.h"

namespace sluice::llm {
namespace {

namespace fs = std::filesystem;
using engine::Digest;
using engine::extend;

// The program or library that holds this code. Another build may read or pack a format differently.
fs::path own_binary() {
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_binary), &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP);
  return map != nullptr && *map->l_name != 0 ? map->l_name : "/proc/self/exe";
}

std::string stamp_of(const ModelConfig& config, const fs::path& location) {
  return has_dummy_weights(config) ? "dummy" : weights_fingerprint(location);
}

class CheckpointWeightCache final : public WeightCache {
 public:
  CheckpointWeightCache(ModelConfig config, std::vector<fs::path> locations, const std::string& first_stamp)
      : config_(std::move(config)), locations_(std::move(locations)), stamps_{first_stamp} {
    for (size_t index = 1; index < locations_.size(); ++index)
      stamps_.push_back(stamp_of(config_, locations_[index]));
  }

  Tensor load(std::string_view layout, size_t bytes, const std::function<Parts()>& pack) override {
    bool is_packing = false;
    try {
      const WeightCacheFolder folder(config_.weight_cache_dir, config_.weight_cache_dir_max_bytes);
      const Digest key = extend(content(folder), layout);
      std::optional<WeightCacheFolder::Lock> lock;
      Tensor entry = folder.find(key, bytes);
      if (!entry.storage) {
        lock.emplace(folder);
        entry = folder.find(key, bytes);
      }
      if (entry.storage) {
        log::info(fmt::format("weight cache: found {}", bytes_text(bytes)));
        return entry;
      }
      folder.make_room(key, bytes);
      is_packing = true;
      const Parts parts = pack();
      is_packing = false;
      folder.store(key, parts);
      log::info(fmt::format("weight cache: stored {}", bytes_text(bytes)));
      return folder.find(key, bytes);
    } catch (const std::runtime_error& error) {
      if (is_packing) throw;
      log::warning(fmt::format("--weight-cache-dir is not used: {}", error.what()));
      return {};
    }
  }

 private:
  Digest content(const WeightCacheFolder& folder) const {
    const bool is_dummy = has_dummy_weights(config_);
    Digest id = extend(folder.digest_of(own_binary()),
                       fmt::format("{} {} {}", SLUICE_VERSION, is_dummy, config_.hf_overrides));
    for (size_t index = 0; index < locations_.size(); ++index) {
      for (const fs::path& file : checkpoint_files(locations_[index], !is_dummy, false))
        id = extend(id, folder.digest_of(file));
      // Otherwise the weights of the files that were opened would be stored under their successors' key.
      if (stamp_of(config_, locations_[index]) != stamps_[index])
        throw std::runtime_error("the model's files changed while it was loading");
    }
    return id;
  }

  ModelConfig config_;
  std::vector<fs::path> locations_;
  std::vector<std::string> stamps_;
};

}  // namespace

std::string weight_cache_stamp(const EngineArgs& args, const fs::path& location) {
  return args.model.weight_cache_dir.empty() ? "" : stamp_of(args.model, location);
}

void use_weight_cache(Backend& backend, const EngineArgs& args, std::vector<fs::path> locations,
                      const std::string& stamp) {
  if (args.model.weight_cache_dir.empty()) return;
  std::erase(locations, fs::path());
  if (!backend.use_weight_cache(
          std::make_shared<CheckpointWeightCache>(args.model, std::move(locations), stamp)))
    log::info("--weight-cache-dir: no effect. It is for models that run on the CPU, in one process.");
}

}  // namespace sluice::llm
