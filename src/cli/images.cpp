#include "cli/images.h"

#include <fmt/core.h>

#include "api/field.h"
#include "base/log.h"
#include "cli/devices.h"
#include "cli/options.h"
#include "cli/ranks.h"
#include "service/images/images.h"

namespace sluice::cli {
namespace {

int max_images(const Settings& settings) {
  const json::value limits = settings.value("--limit-mm-per-prompt");
  const api::Field limit = api::Field(limits, "--limit-mm-per-prompt")["image"];
  return (limit.is_object() ? limit["count"] : limit).integer(0).value_or(INT_MAX);
}

std::filesystem::path media_folder(const Settings& settings) {
  const std::string folder = settings.text("--allowed-local-media-path");
  if (folder.empty()) return {};
  if (!std::filesystem::is_directory(folder))
    throw UsageError(
        fmt::format("--allowed-local-media-path is {}, which is not a folder", api::excerpt(folder)));
  return std::filesystem::canonical(folder);
}

bool wants_images(const Settings& settings) {
  if (settings.on("--language-model-only") || max_images(settings) == 0) return false;
  // Only one process's CPU can take them, and a model should not lose its GPU for their sake.
  return rank_count() == 1 && choose_devices(settings).empty();
}

}  // namespace

models::Model load_with_images(const Settings& settings, const std::filesystem::path& location,
                               models::LoadOptions options) {
  options.images = wants_images(settings);
  options.image_settings = settings.text("--mm-processor-kwargs");
  try {
    return models::load(location, options);
  } catch (const models::BadTower& error) {
    if (settings.given("--mm-processor-kwargs")) throw;
    log::warning(fmt::format("the model takes no images, because {}", error.what()));
    options.images = false;
    return models::load(location, options);
  }
}

std::shared_ptr<service::Images> make_images(const Settings& settings, const models::Model& model) {
  if (!model.vision) return nullptr;
  log::info(fmt::format("images: at most {} tokens each", model.vision->max_tokens));
  const std::shared_ptr<Backend> backend =
      make_cpu_backend({.float32 = backend_options(settings).float32}, compute_threads(settings));
  return std::make_shared<service::Images>(
      model.vision,
      [backend](const Graph& graph, const Limits& limits) { return backend->compile(graph, limits); },
      service::ImageOptions{{settings.list("--allowed-media-domains"), media_folder(settings)},
                            static_cast<size_t>(max_images(settings)),
                            static_cast<size_t>(settings.number("--mm-processor-cache-gb") * (1 << 30))});
}

Settings with_room_for_images(Settings settings, const models::Model& model) {
  constexpr int kStreamsBeside = 64;
  const int least =
      model.vision && model.vision->bidirectional ? model.vision->max_tokens + kStreamsBeside : 0;
  if (settings.integer("--max-num-batched-tokens") < least) {
    log::info(fmt::format("--max-num-batched-tokens is raised to {}, to hold an image", least));
    settings.set("--max-num-batched-tokens", std::to_string(least));
  }
  return settings;
}

}  // namespace sluice::cli
