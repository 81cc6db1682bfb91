#include "llm/loading/draft_head.h"

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

#include "engine/engine.h"
#include "engine/spec_decode/head_drafter.h"
#include "llm/loading/memory_plan.h"
#include "llm/loading/model_files.h"

namespace sluice::llm {
namespace {

namespace fs = std::filesystem;
using Method = SpeculativeConfig::Method;

std::string left_out(std::string_view head, std::string_view cause) {
  return fmt::format("the {} is not used: {}", head, cause);
}

DraftFiles locate_named(const EngineArgs& args, bool download) {
  const SpeculativeConfig& config = args.speculative;
  const fs::path path = locate(config.model, config.revision, download, args.model,
                               [download](const auto&) { return download; });
  if (path.empty())
    return {.warning =
                "the draft model is not counted, since it is a GGUF file that is still to be downloaded"};
  if (config.method == Method::kDraftModel && !models::is_draft_head(path)) return {.model = path};
  const models::WeightSource source = download ? weight_source(args.model) : models::WeightSource::kDummy;
  return {.head = models::DraftHeadOptions{path, source}};
}

// The profile of the graph with the head. What was set aside on a GPU for an image encoder stays so.
MemoryProfile profile_with_head(const models::Model& model, const ChosenBackend& chosen) {
  const Limits limits = engine::plan_limits({}, chosen.options, 0);
  const MemoryProfile& plain = chosen.profiles.front();
  MemoryProfile profile = chosen.backend->profile(model.draft_head->graph, limits);
  if (!profile.has_draft_head) throw Unsupported("heads do not run " + chosen.backend->summary());
  profile.available_bytes = plain.available_bytes;
  for (size_t index = 0; index < profile.devices.size(); ++index)
    profile.devices[index].free_bytes = plain.devices[index].free_bytes;
  if (model.vision && !profile.devices.empty()) {
    profile.devices.front().taken_bytes +=
        plain.devices.front().taken_bytes -
        chosen.backend->profile(model.graph, limits).devices.front().taken_bytes;
  }
  return profile;
}

// A head that nobody asked for may cost neither context nor images.
void require_room(const EngineArgs& args, const ChosenBackend& chosen, const MemoryProfile& profile,
                  size_t encoder_bytes) {
  const auto plan = [&](const MemoryProfile& of_target) {
    return plan_memory({of_target}, args.cache, chosen.options, !args.model.max_model_len, encoder_bytes);
  };
  const MemoryPlan with = plan(profile);
  if (args.speculative.method != Method::kAuto) return;
  const MemoryPlan without = plan(chosen.profiles.front());
  const char* remedy = R"(--speculative-config '{"method": "mtp"}' uses it anyway)";
  if (with.max_model_len < without.max_model_len) {
    throw std::runtime_error(fmt::format("it would shorten the context from {} to {} tokens; {}",
                                         without.max_model_len, with.max_model_len, remedy));
  }
  if (with.encoder_bytes < without.encoder_bytes)
    throw std::runtime_error(fmt::format("it would take memory from the image encoder; {}", remedy));
}

}  // namespace

DraftFiles locate_draft_files(const EngineArgs& args, models::WeightSource source, bool download) {
  const SpeculativeConfig& config = args.speculative;
  if (config.method == Method::kDraftModel) return locate_named(args, download);
  const bool is_asked_for = config.method == Method::kMtp || config.method == Method::kEagle3;
  // Random weights would have a head whatever the config says.
  if (!is_asked_for && (config.method != Method::kAuto || source == models::WeightSource::kDummy)) return {};
  if (config.model.empty()) return {.head = models::DraftHeadOptions{}};
  try {
    return locate_named(args, download);
  } catch (const std::runtime_error& error) {
    return {.warning = left_out("draft head", error.what())};
  }
}

std::string add_draft_head(const EngineArgs& args, models::Model& model, ChosenBackend& chosen,
                           size_t encoder_bytes) {
  engine::SpeculationOptions& speculation = chosen.options.speculation;
  if (speculation.num_speculative_tokens <= 0) {
    model.draft_head.reset();
    return {};
  }
  if (!model.draft_head_error.empty()) return left_out("draft head", model.draft_head_error);
  if (!model.draft_head) {
    const bool is_missing = args.speculative.method == Method::kMtp && args.speculative.model.empty();
    return is_missing ? left_out("method mtp", "the checkpoint has no MTP head of a supported family") : "";
  }
  try {
    if (mpi::world_size() > 1) throw Unsupported("heads do not run over MPI ranks");
    MemoryProfile profile = profile_with_head(model, chosen);
    require_room(args, chosen, profile, encoder_bytes);
    chosen.profiles.front() = std::move(profile);
  } catch (const std::runtime_error& error) {
    return left_out(std::exchange(model.draft_head, std::nullopt)->name, error.what());
  }
  model.graph = std::move(model.draft_head->graph);
  speculation.make_head = [has_cache = model.draft_head->has_cache](ModelRunner& target,
                                                                    engine::Cache& cache) {
    return std::make_unique<engine::HeadDrafter>(target, cache, has_cache);
  };
  return {};
}

}  // namespace sluice::llm
