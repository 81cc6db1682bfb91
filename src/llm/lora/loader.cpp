#include "llm/lora/loader.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "base/log.h"
#include "engine/kv_cache/digest.h"
#include "llm/loading/model_files.h"
#include "llm/validation/checks.h"
#include "models/lora.h"

namespace sluice::llm {
namespace {

// It starts with a byte that UTF-8 never has, so no client's salt can equal it.
std::string cache_salt(const std::vector<LowRank>& sites) {
  engine::Digest digest{};
  EncodedRow row;
  for (const auto& [down, up] : sites) {
    std::vector<uint8_t> bytes;
    for (const MatrixPtr& matrix : down ? std::vector{down, up} : std::vector<MatrixPtr>()) {
      row.resize(matrix->encoding(), matrix->columns());
      for (int index = 0; index < matrix->rows(); ++index) {
        matrix->read_row(index, row);
        bytes.insert(bytes.end(), row.codes.begin(), row.codes.end());
      }
    }
    digest = engine::extend(digest, bytes);
  }
  return "\xFF" + std::string(reinterpret_cast<const char*>(digest.data()), digest.size());
}

// What it throws reaches a client, who may learn neither the hub's address nor where its cache is.
models::Lora read_adapter(const std::string& source, const auto& sites, const ModelConfig& config) {
  std::filesystem::path folder;
  try {
    folder = locate(source, "main", true, config);
  } catch (const std::runtime_error& error) {
    log::warning(error.what());
    throw std::runtime_error(
        fmt::format("{} is no folder, and did not come from the hub; the log has the cause", quote(source)));
  }
  try {
    return models::read_lora(folder, sites);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(boost::replace_all_copy(std::string(error.what()), folder.string(), source));
  }
}

// vLLM names some projections by the layer that it fuses them into.
bool is_targeted(std::string_view module, const std::vector<std::string>& targets) {
  const std::string_view name = module.substr(module.rfind('.') + 1);
  const std::string_view fused = name == "q_proj" || name == "k_proj" || name == "v_proj" ? "qkv_proj"
                                 : name == "gate_proj" || name == "up_proj"               ? "gate_up_proj"
                                                                                          : name;
  return targets.empty() || std::ranges::any_of(targets, [&](const std::string& target) {
           return target == name || target == fused;
         });
}

}  // namespace

std::unique_ptr<LoraRegistry> load_loras(const EngineArgs& args, const models::Model& model,
                                         std::shared_ptr<const Backend> backend) {
  auto loader = [config = args.model, sites = model.adapter_sites, targets = args.lora.lora_target_modules,
                 backend = std::move(backend)](LoraAdapter& adapter) {
    models::Lora lora = read_adapter(adapter.source, sites, config);
    for (size_t site = 0; site < sites.size(); ++site) {
      if (!is_targeted(sites[site].module, targets)) lora.sites[site] = {};
    }
    if (lora.tower_tensors > 0) {
      log::warning(fmt::format("{} tensors of the adapter {} are for an encoder, and are left out",
                               lora.tower_tensors, adapter.name));
    }
    adapter.weights = backend->pack_adapter(lora.sites);
    adapter.cache_salt = cache_salt(lora.sites);
  };
  auto registry = std::make_unique<LoraRegistry>(std::move(loader), args.model.served_model_name);
  for (const LoraModule& module : args.lora.lora_modules) registry->load(module.name, module.path, false);
  return registry;
}

}  // namespace sluice::llm
