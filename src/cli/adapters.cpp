#include "cli/adapters.h"

#include <fmt/format.h>

#include <boost/algorithm/string/replace.hpp>

#include "api/field.h"
#include "base/log.h"
#include "cli/model_files.h"
#include "cli/options.h"
#include "engine/kv_cache/digest.h"
#include "models/lora.h"

namespace sluice::cli {
namespace {

// A client's salt is UTF-8, in which the first byte of this one never occurs.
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
models::Lora read_adapter(const std::string& source, const auto& sites, const Settings& settings) {
  std::filesystem::path folder;
  try {
    folder = locate(source, "main", true, settings);
  } catch (const std::runtime_error& error) {
    log::warning(error.what());
    throw std::runtime_error(fmt::format(
        "{} is no folder, and did not come from the hub; the log has the cause", api::excerpt(source)));
  }
  try {
    return models::read_lora(folder, sites);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(boost::replace_all_copy(std::string(error.what()), folder.string(), source));
  }
}

// NAME=PATH, or a JSON object.
std::pair<std::string, std::string> read_module(const std::string& entry) {
  if (entry.starts_with('{')) {
    const json::value value = api::parse_json(entry, "--lora-modules");
    const api::Field module(value, "--lora-modules");
    return {std::string(module["name"].required().text()), std::string(module["path"].required().text())};
  }
  const size_t sign = entry.find('=');
  if (sign == std::string::npos)
    throw UsageError(fmt::format("--lora-modules takes NAME=PATH, but has {}", api::excerpt(entry)));
  return {entry.substr(0, sign), entry.substr(sign + 1)};
}

}  // namespace

std::shared_ptr<service::Adapters> load_adapters(const Settings& settings, const models::Model& model) {
  if (!settings.on("--enable-lora")) return nullptr;
  auto loader = [&settings, sites = model.adapter_sites](service::NamedAdapter& adapter) {
    const models::Lora lora = read_adapter(adapter.source, sites, settings);
    if (lora.tower_tensors > 0) {
      log::warning(fmt::format("{} tensors of the adapter {} are for an encoder, and are left out",
                               lora.tower_tensors, adapter.name));
    }
    adapter.weights =
        make_cpu_backend(backend_options(settings), compute_threads(settings))->pack_adapter(lora.sites);
    adapter.cache_salt = cache_salt(lora.sites);
  };
  auto adapters = std::make_shared<service::Adapters>(std::move(loader), model_names(settings));
  for (const std::string& entry : settings.list("--lora-modules")) {
    const auto [name, source] = read_module(entry);
    adapters->load(name, source, false);
  }
  return adapters;
}

}  // namespace sluice::cli
