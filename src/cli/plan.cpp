// `sluice plan` and `sluice models`: what can be told about a model without loading it.
#include <fmt/format.h>

#include <algorithm>

#include "api/json.h"
#include "base/available_memory.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/engine_args.h"
#include "cli/serve_flags.h"
#include "hub/cache_listing.h"
#include "hub/hub.h"
#include "llm/loading/model_plan.h"

namespace sluice::cli {
namespace {

using llm::DevicePlan;
using llm::ModelPlan;
using models::RunnerType;
using models::WeightSource;

enum PlanStatus { kFits = 0, kNotSupported = 1, kDoesNotFit = 4 };

const Flag kJsonFlag{"--json", FlagType::kSwitch, "false", "Prints JSON, for scripts."};

const char* runner_name(RunnerType runner) {
  return runner == RunnerType::kGenerate  ? "generate"
         : runner == RunnerType::kPooling ? "pooling"
                                          : "transcription";
}

json::value text_or_null(const std::string& text) { return text.empty() ? json::value() : json::value(text); }

json::object to_json(const std::string& model, const ModelPlan& plan) {
  json::array devices;
  for (const DevicePlan& device : plan.devices) {
    devices.push_back(json::object{{"name", device.name},
                                   {"weight_bytes", device.weights},
                                   {"runtime_bytes", device.runtime},
                                   {"loaded_bytes", device.loaded()},
                                   {"activation_bytes", device.activations},
                                   {"kv_cache_bytes", device.kv_cache},
                                   {"peak_bytes", device.peak()},
                                   {"available_bytes", device.available}});
  }
  return {{"model", model},
          {"supported", true},
          {"fits", plan.fits()},
          {"reason", text_or_null(plan.shortage)},
          {"checked", plan.basis == WeightSource::kDummy ? "config" : "tensors"},
          {"model_type", plan.type},
          {"quantization", text_or_null(plan.quantization)},
          {"runner", runner_name(plan.runner)},
          {"dialect", text_or_null(plan.dialect)},
          {"download_bytes", plan.download_bytes},
          {"devices", devices},
          {"model_context", plan.model_context},
          {"longest_context", plan.longest_context},
          {"remedies", json::array(plan.remedies.begin(), plan.remedies.end())},
          {"warnings", json::array(plan.warnings.begin(), plan.warnings.end())}};
}

void print_line(std::string_view label, const std::string& text) { fmt::print("{:<11}{}\n", label, text); }

void print_plan(const ModelPlan& plan) {
  const bool is_estimate = plan.basis == WeightSource::kDummy;
  print_line("Supported",
             fmt::format("yes, by its {}: {}, {}, runner {}", is_estimate ? "config" : "config and tensors",
                         plan.type, plan.quantization.empty() ? "not quantized" : plan.quantization,
                         runner_name(plan.runner)));
  if (!plan.dialect.empty()) print_line("Dialect", plan.dialect);
  print_line("Download", plan.download_bytes == 0
                             ? "nothing"
                             : (is_estimate ? "about " : "") + bytes_text(plan.download_bytes));
  for (const DevicePlan& device : plan.devices) {
    print_line("Memory", fmt::format("{}: {} once loaded and {} at the peak, of {} available", device.name,
                                     bytes_text(device.loaded()), bytes_text(device.peak()),
                                     bytes_text(device.available)));
    print_line("", fmt::format("weights {}, runtime {}, activations {}, full KV cache {}",
                               bytes_text(device.weights), bytes_text(device.runtime),
                               bytes_text(device.activations), bytes_text(device.kv_cache)));
  }
  print_line("Context",
             fmt::format("{} of the model's {} tokens fit", plan.longest_context, plan.model_context));
  print_line("Fits", plan.fits() ? "yes" : "no: " + plan.shortage);
  for (const std::string& remedy : plan.remedies) print_line(plan.fits() ? "More with" : "Fits with", remedy);
  for (const std::string& warning : plan.warnings) print_line("Warning", warning);
}

int plan(const Command& command, const Settings& command_line) {
  const bool prints_json = command_line.on("--json");
  std::string model = command_line.text("--model");
  try {
    const Resolved resolved = resolve_serve_settings(command, command_line);
    log::set_level(resolved.settings.given("--log-level") ? resolved.settings.text("--log-level")
                                                          : "warning");
    const EngineArgs args = engine_args(resolved.settings);
    model = args.model.model;
    const ModelPlan plan = llm::plan_model(args);
    if (prints_json) {
      fmt::print("{}\n", api::to_json(to_json(model, plan)));
    } else {
      print_plan(plan);
    }
    return plan.fits() ? kFits : kDoesNotFit;
  } catch (const std::exception& error) {
    // A wrong flag, or a hub that cannot be reached, says nothing about the model.
    const bool is_unknown = dynamic_cast<const ConfigError*>(&error) != nullptr ||
                            dynamic_cast<const hub::ModelUnavailable*>(&error) != nullptr;
    if (prints_json) {
      fmt::print("{}\n",
                 api::to_json(json::object{{"model", model},
                                           {"supported", is_unknown ? json::value() : json::value(false)},
                                           {"fits", nullptr},
                                           {"reason", error.what()}}));
    } else {
      print_line("Supported", is_unknown ? "unknown" : "no");
      std::fflush(stdout);
    }
    fmt::print(stderr, "sluice: {}\n", error.what());
    return kNotSupported;
  }
}

json::object describe(const hub::CachedModel& cached) {
  json::object row{
      {"model", cached.name}, {"revision", cached.revision}, {"bytes", cached.bytes}, {"supported", false},
      {"fits", nullptr},      {"has_weights", nullptr},      {"reason", nullptr}};
  try {
    const ModelPlan plan = llm::plan_model({.model = {.model = cached.location}});
    row["supported"] = true;
    row["fits"] = plan.fits();
    row["has_weights"] = plan.basis == WeightSource::kFiles;
    row["reason"] = text_or_null(plan.shortage);
  } catch (const std::exception& error) {
    row["reason"] = error.what();
  }
  return row;
}

int list_models(const Command& /*command*/, const Settings& settings) {
  log::set_level("error");
  const std::filesystem::path cache = settings.given("--download-dir")
                                          ? std::filesystem::path(settings.text("--download-dir"))
                                          : hub::HubOptions::from_environment().cache;
  const std::vector<hub::CachedModel> models = hub::list_cache(cache);
  if (settings.on("--json")) {
    json::array rows;
    for (const hub::CachedModel& cached : models) rows.push_back(describe(cached));
    fmt::print("{}\n", api::to_json(rows));
    return 0;
  }
  if (models.empty()) fmt::print("There is no model in {}.\n", cache.string());
  size_t width = 0;
  for (const hub::CachedModel& cached : models) width = std::max(width, cached.name.size());
  for (const hub::CachedModel& cached : models) {
    json::object row = describe(cached);
    fmt::print("{:<{}}  {:<10.10}  {:>10}  {}{}\n", cached.name, width, cached.revision,
               bytes_text(cached.bytes),
               row["supported"] == false ? "not supported: " + std::string(row["reason"].as_string())
               : row["fits"] == true     ? "supported"
                                         : "supported, but does not fit",
               row["has_weights"] == false ? "; its weights are not downloaded" : "");
  }
  return 0;
}

}  // namespace

Subcommand plan_command() {
  std::vector<FlagSection> sections = serve_sections();
  sections.front().flags.push_back(kJsonFlag);
  return {{"plan", "Says whether a model is supported and fits, without downloading its weights.", "--model",
           sections},
          plan};
}

Subcommand models_command() {
  const Command serve = serve_command().command;
  return {{"models",
           "Lists the models in the hub cache, with their sizes and whether each is supported.",
           "",
           {{"Flags", {*find_flag(serve, "--download-dir"), kJsonFlag}}}},
          list_models};
}

}  // namespace sluice::cli
