#include "llm/data_parallel/load_engines.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "llm/data_parallel/data_parallel_client.h"
#include "llm/data_parallel/merged_cache_events.h"
#include "llm/loading/model_files.h"
#include "llm/loading/model_plan.h"

namespace sluice::llm {

EngineArgs with_engines_that_fit(EngineArgs args) {
  int& size = args.parallel.data_parallel_size;
  if (size == 1) return args;
  const int asked = size;
  const int placed = static_cast<int>(place_engines(args, size).engines.size());
  if (placed == 1 || plan_model(args).fits()) return args;
  for (size = placed - 1; size > 1 && !plan_model(args).fits();) --size;
  log::warning(
      fmt::format("--data-parallel-size: it is lowered from {} to {}, because there is too little memory "
                  "for more copies of the model",
                  asked, size));
  return args;
}

LoadedModel load_engines(const EngineArgs& args, const std::filesystem::path& location, Hooks hooks,
                         const LoadEngine& load) {
  if (hooks.make_cache_observer) hooks.make_cache_observer = merge_cache_events(hooks.make_cache_observer());
  const auto stamp = [location, has_files = !has_dummy_weights(args.model)] {
    return has_files ? weights_fingerprint(location) : std::string();
  };
  const auto load_at = [args, hooks, load, stamp, first_stamp = stamp()](const Placement& placement,
                                                                         bool is_first) {
    log::info("data parallelism: loading an engine on " + placement.name);
    EngineArgs own = args;
    own.device = placement.device;
    if (!is_first) own.lora.lora_modules.clear();
    LoadedModel model = load(own, hooks);
    // Or the same request would get another answer from this engine than from the rest.
    if (stamp() != first_stamp)
      throw std::runtime_error("the model's files have changed since the first engine was loaded");
    return model;
  };

  const Placements placed = place_engines(args, args.parallel.data_parallel_size);
  if (!placed.note.empty()) log::warning("--data-parallel-size: " + placed.note);
  std::vector<LoadedModel> models;
  for (const Placement& placement : placed.engines) {
    LoadedModel model = load_at(placement, models.empty());
    if (models.empty()) {
      models.push_back(std::move(model));
    } else {
      // An automatic length follows the free memory, which no two engines find quite alike.
      models.front().max_model_len = std::min(models.front().max_model_len, model.max_model_len);
      models.push_back({std::move(model.engine)});
    }
  }

  const auto load_later = [load_at, length = models.front().max_model_len](const Placement& placement) {
    LoadedModel model = load_at(placement, false);
    if (model.max_model_len < length) {
      throw std::runtime_error(fmt::format(
          "a new engine has memory for a context of {} tokens, but {} are served; start with a lower "
          "--max-model-len, or with --elastic-ep-max-dp-size",
          model.max_model_len, length));
    }
    return std::move(model.engine);
  };
  auto client = std::make_unique<DataParallelClient>(
      DataParallelClient::Loader{[args](int size) { return place_engines(args, size); }, load_later},
      models.front().kv_cache.num_blocks);
  for (size_t rank = 0; rank < models.size(); ++rank)
    client->add(placed.engines[rank], std::move(models[rank].engine));
  models.front().engine = std::move(client);
  return std::move(models.front());
}

}  // namespace sluice::llm
