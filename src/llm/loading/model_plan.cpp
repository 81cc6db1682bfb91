#include "llm/loading/model_plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/available_memory.h"
#include "chat/dialects/choose.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_tokenizer.h"
#include "distributed/mpi/tensor_parallel.h"
#include "engine/engine.h"
#include "graph/op_info.h"
#include "hub/hub.h"
#include "llm/data_parallel/placement.h"
#include "llm/loading/dummy_tokenizer.h"
#include "llm/loading/generative_model.h"
#include "llm/loading/memory_plan.h"
#include "llm/loading/model_files.h"
#include "llm/loading/non_generative_models.h"
#include "llm/loading/online_quantization.h"
#include "llm/loading/tokenizer.h"
#include "llm/validation/engine_args.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

namespace fs = std::filesystem;
using models::RunnerType;
using models::WeightSource;

// docs/loading.md says how these were measured.
constexpr size_t kProgramBytes = size_t{27} << 20;
constexpr size_t kTokenizerBytesPerToken = 650;
constexpr size_t kDummyTokenizerBytesPerToken = 220;

struct Checkpoint {
  fs::path location;
  WeightSource source = WeightSource::kFiles;
  RunnerType runner = RunnerType::kGenerate;
};

Measurement measure(const EngineArgs& args, const Checkpoint& checkpoint) {
  return checkpoint.runner == RunnerType::kGenerate
             ? measure_generative_model(args, checkpoint.location, checkpoint.source)
             : measure_non_generative_model(args, checkpoint.location, checkpoint.source, checkpoint.runner);
}

struct Fit {
  std::optional<MemoryPlan> memory;  // nothing if it does not fit
  std::string shortage;
};

Fit fit(const Measurement& measured, CacheConfig cache, int max_model_len, bool auto_fit) {
  if (measured.cache_bytes) cache.kv_cache_memory_bytes = measured.cache_bytes;
  engine::Options options = measured.options;
  options.max_model_len = max_model_len;
  try {
    return {plan_memory(measured.profiles, cache, options, auto_fit, measured.vision_bytes)};
  } catch (const std::runtime_error& error) {
    return {std::nullopt, error.what()};
  }
}

// As the server would. Only a model that generates text has its context shortened.
Fit fit(const Measurement& measured, const EngineArgs& args, RunnerType runner) {
  return fit(measured, args.cache, measured.options.max_model_len,
             !args.model.max_model_len && runner == RunnerType::kGenerate);
}

// An embedding table is read where it lies in the checkpoint, so it counts here and not in memory.
uint64_t estimated_file_bytes(const Graph& graph) {
  std::set<const Matrix*> matrices;
  for (const Node& node : graph.nodes()) {
    for (const Projection* projection : projections_of(node.op)) matrices.insert(projection->weight.get());
    if (const auto* embed = std::get_if<op::Embed>(&node.op)) matrices.insert(embed->table.get());
  }
  double bytes = 0;
  for (const Matrix* matrix : matrices) {
    const Encoding& encoding = matrix->encoding();
    const bool has_nibbles =
        encoding.codes == Encoding::Codes::kUint4 || encoding.codes == Encoding::Codes::kFp4;
    double each = has_nibbles ? 0.5 : static_cast<double>(encoding.code_bytes());
    if (encoding.sub_block_size > 0) each += 1.0 / encoding.sub_block_size;
    if (!encoding.is_plain() && encoding.codes != Encoding::Codes::kE4M3) each += 2.0 / encoding.group_size;
    bytes += each * matrix->rows() * matrix->columns();
  }
  return static_cast<uint64_t>(bytes);
}

size_t runtime_bytes(const Graph& graph, const ModelConfig& config, const Checkpoint& checkpoint) {
  const bool is_dummy = checkpoint.source == WeightSource::kDummy && config.tokenizer.empty() &&
                        !chat::has_tokenizer(checkpoint.location);
  const size_t token_bytes = is_dummy ? kDummyTokenizerBytesPerToken : kTokenizerBytesPerToken;
  for (const Node& node : graph.nodes()) {
    const auto* embed = std::get_if<op::Embed>(&node.op);
    if (embed != nullptr && !embed->by_position) return kProgramBytes + token_bytes * embed->table->rows();
  }
  return kProgramBytes;
}

std::vector<DevicePlan> device_plans(const Measurement& measured, size_t runtime, size_t cache_bytes) {
  const MemoryProfile& target = measured.profiles.front();
  DevicePlan host{.name = "CPU",
                  .weights = measured.vision_weight_bytes,
                  .runtime = runtime,
                  .activations = measured.vision_bytes - measured.vision_weight_bytes,
                  .available = available_memory()};
  std::vector<DevicePlan> devices;
  devices.reserve(target.devices.size());
  for (const DeviceMemory& device : target.devices) {
    devices.push_back(
        {.name = device.name,
         .kv_cache = static_cast<size_t>(device.cache_fraction * static_cast<double>(cache_bytes)),
         .available = device.free_bytes,
         .cache_fraction = device.cache_fraction});
  }
  for (const MemoryProfile& profile : measured.profiles) {
    for (size_t i = 0; i < devices.size(); ++i) devices[i].weights += profile.devices[i].taken_bytes;
    if (devices.empty()) host.weights += profile.weight_bytes;
    host.weights += profile.offloaded_bytes;
    host.activations += profile.working_bytes;
  }
  if (devices.empty()) {
    host.kv_cache = cache_bytes;
    host.cache_fraction = 1;
  }
  devices.push_back(host);
  return devices;
}

// Every data-parallel engine is taken to be like the first, but they share its image encoder.
void add_other_engines(const Placements& placed, const Measurement& measured, ModelPlan& plan) {
  if (!placed.note.empty()) plan.warnings.push_back("--data-parallel-size: " + placed.note);
  const std::vector<DevicePlan> first = plan.devices;
  for (size_t rank = 1; rank < placed.engines.size(); ++rank) {
    DevicePlan& host = plan.devices.back();
    host.weights += first.back().weights - measured.vision_weight_bytes;
    host.activations += first.back().activations - (measured.vision_bytes - measured.vision_weight_bytes);
    host.kv_cache += first.back().kv_cache;
    host.cache_fraction += first.back().cache_fraction;
    for (size_t index = 0; index + 1 < first.size(); ++index) {
      plan.devices.insert(plan.devices.end() - 1, first[index])->name = placed.engines[rank].gpus.at(index);
    }
  }
}

// Tries the flags that save memory, the least harmful first.
std::vector<std::string> find_remedies(const EngineArgs& args, const Checkpoint& checkpoint,
                                       const ModelPlan& plan) {
  std::vector<std::string> remedies;
  if (!plan.fits() && plan.longest_context > 0)
    remedies.push_back(fmt::format("--max-model-len {}", plan.longest_context));
  const auto attempt = [&](const char* flag, const auto& change) {
    EngineArgs changed = args;
    change(changed);
    const Fit result = fit(measure(changed, checkpoint), changed, checkpoint.runner);
    const bool helps = result.memory && (!plan.fits() || result.memory->max_model_len > plan.longest_context);
    if (helps)
      remedies.push_back(fmt::format("{}, for a context of {} tokens", flag, result.memory->max_model_len));
    return helps;
  };
  if (plan.longest_context > 0 && args.cache.kv_cache_dtype == CacheConfig::Dtype::kAuto)
    attempt("--kv-cache-dtype fp8",
            [](EngineArgs& changed) { changed.cache.kv_cache_dtype = CacheConfig::Dtype::kFp8; });
  if (plan.quantization.empty() && args.model.quantization != "int4" &&
      !(args.model.quantization != "int8" &&
        attempt("--quantization int8", [](EngineArgs& changed) { changed.model.quantization = "int8"; })))
    attempt("--quantization int4", [](EngineArgs& changed) { changed.model.quantization = "int4"; });
  if (plan.longest_context > 0) return remedies;
  for (const DevicePlan& device : plan.devices) {
    if (device.peak() > device.available)
      remedies.push_back(fmt::format("more than {} of further memory on {}",
                                     bytes_text(device.peak() - device.available), device.name));
  }
  if (remedies.empty())
    remedies.emplace_back("a little more memory, or a larger share of it for the model or its KV cache");
  return remedies;
}

std::string dialect_of(const EngineArgs& args, const fs::path& model) {
  const fs::path location =
      args.model.tokenizer.empty()
          ? model
          : locate(args.model.tokenizer, args.model.tokenizer_revision, false, args.model);
  const chat::Assets assets = fs::is_directory(location)
                                  ? chat::read_assets_without_tokenizer(location)
                                  : read_text_files(location, location, args.model).assets;
  return chat::dialect_name(assets, chat_options(args.chat));
}

// Fills in the plan's members for a server with several models.
void add_cache_sizes(const EngineArgs& args, const Measurement& measured, const Fit& asked, ModelPlan& plan) {
  constexpr int kShortestUsefulContext = 4096;
  constexpr int kPoolingSteps = 4;
  const auto bytes_for = [&](int tokens) {
    engine::Options options = measured.options;
    options.max_model_len = tokens;
    return min_cache_bytes(measured.profiles, options);
  };
  const int length = plan.max_model_len = measured.options.max_model_len;
  const CacheConfig& cache = args.cache;
  const bool generates = plan.runner == RunnerType::kGenerate;
  const bool auto_fit = generates && !args.model.max_model_len;
  if (cache.kv_cache_memory_bytes) {
    plan.least_cache_bytes = *cache.kv_cache_memory_bytes;
  } else if (!generates) {
    const size_t steps = bytes_for(kPoolingSteps * measured.options.max_num_batched_tokens);
    plan.least_cache_bytes = std::max(bytes_for(length), std::min<size_t>(*measured.cache_bytes, steps));
  } else if (asked.memory && (cache.num_gpu_blocks_override || cache.gpu_memory_utilization)) {
    plan.least_cache_bytes = asked.memory->cache_bytes;
  } else {
    plan.least_cache_bytes = bytes_for(auto_fit ? std::min(length, kShortestUsefulContext) : length);
    plan.whole_cache_bytes = bytes_for(length);
  }
  // Without the graph, which keeps the checkpoint mapped.
  const Measurement sizes{.profiles = measured.profiles, .options = measured.options};
  plan.context_with = [sizes, length, auto_fit](size_t bytes) {
    const Fit result = fit(sizes, {.kv_cache_memory_bytes = static_cast<int64_t>(bytes)}, length, auto_fit);
    return result.memory ? result.memory->max_model_len : 0;
  };
}

ModelPlan plan_checkpoint(const EngineArgs& given, const fs::path& location, WeightSource source) {
  EngineArgs args = with_nearest_quantization(given, location);
  const Placements placed =
      is_data_parallel(args.parallel) ? place_engines(args, args.parallel.data_parallel_size) : Placements();
  if (!placed.engines.empty()) args.device = placed.engines.front().device;
  const Checkpoint checkpoint{location, source, choose_runner_type(args.model, location)};
  const Measurement measured = measure(args, checkpoint);
  const Fit asked = fit(measured, args, checkpoint.runner);
  const Fit longest = fit(measured, args.cache, measured.max_context, true);
  ModelPlan plan{
      .basis = source,
      .type = measured.model.type,
      .quantization = measured.model.quantization,
      .runner = checkpoint.runner,
      .download_bytes = source == WeightSource::kDummy ? estimated_file_bytes(measured.model.graph) : 0,
      .devices = device_plans(measured, runtime_bytes(measured.model.graph, args.model, checkpoint),
                              asked.memory ? asked.memory->cache_bytes : 0),
      .model_context = measured.max_context,
      .longest_context = longest.memory ? longest.memory->max_model_len : 0,
      .shortage = asked.shortage,
      .warnings = measured.model.warnings,
      .tasks = measured.tasks,
      .takes_images = measured.model.vision != nullptr};
  add_cache_sizes(args, measured, asked, plan);
  add_other_engines(placed, measured, plan);
  if (asked.memory)
    plan.warnings.insert(plan.warnings.end(), asked.memory->warnings.begin(), asked.memory->warnings.end());
  if (plan.fits() && args.cache.kv_cache_memory_bytes &&
      plan.devices.back().peak() > plan.devices.back().available)
    plan.warnings.emplace_back(
        "memory would run out before the KV cache is full; lower --kv-cache-memory-bytes");
  if (!plan.fits() || (!args.model.max_model_len && plan.longest_context < plan.model_context))
    plan.remedies = find_remedies(args, checkpoint, plan);
  return plan;
}

// Calls `work`, and puts the model's name in its errors where they name the preview, which is about to
// vanish.
template <typename Work>
auto with_model_in_errors(const std::string& model, const fs::path& preview, const Work& work) {
  try {
    return work();
  } catch (const ConfigError&) {
    throw;
  } catch (const hub::ModelUnavailable&) {
    throw;
  } catch (const std::runtime_error& error) {
    std::string message = error.what();
    const std::string path = preview.string();
    for (size_t at = 0; (at = message.find(path, at)) != std::string::npos; at += model.size())
      message.replace(at, path.size(), model);
    throw std::runtime_error(message);
  }
}

// Nothing for a GGUF file without its header.
std::optional<WeightSource> source_of(const hub::PendingDownload& pending) {
  if (pending.no_headers_cause.empty()) return WeightSource::kHeaders;
  return fs::is_directory(pending.preview) ? std::optional(WeightSource::kDummy) : std::nullopt;
}

}  // namespace

ModelPlan plan_model(const EngineArgs& args) {
  validate(args);
  const auto plan_at = [&](const fs::path& location, WeightSource source) {
    ModelPlan plan = plan_checkpoint(args, location, source);
    if (plan.runner == RunnerType::kGenerate) plan.dialect = dialect_of(args, location);
    return plan;
  };
  std::optional<ModelPlan> plan;
  const auto plan_download = [&](const hub::PendingDownload& pending) {
    const std::optional<WeightSource> source = source_of(pending);
    if (!source) throw hub::ModelUnavailable(pending.no_headers_cause);
    plan = with_model_in_errors(args.model.model, pending.preview,
                                [&] { return plan_at(pending.preview, *source); });
    if (pending.bytes > 0) plan->download_bytes = pending.bytes;
    if (source == WeightSource::kDummy)
      plan->warnings.push_back("the files' headers are not checked: " + pending.no_headers_cause);
    return false;
  };
  const fs::path location = locate(args.model.model, args.model.revision, true, args.model, plan_download);
  if (plan) return *plan;
  const bool has_only_configs = fs::is_directory(location) && !checkpoint::has_weight_files(location);
  plan = plan_at(location, has_only_configs ? WeightSource::kDummy : weight_source(args.model));
  if (has_dummy_weights(args.model)) plan->download_bytes = 0;
  return *plan;
}

fs::path locate_checked(const EngineArgs& given) {
  // Data parallelism makes do with as few engines as fit.
  EngineArgs args = given;
  args.parallel.data_parallel_size = 1;
  const auto check = [&](const hub::PendingDownload& pending) {
    const std::optional<WeightSource> source = source_of(pending);
    if (!source) return true;
    with_model_in_errors(args.model.model, pending.preview, [&] {
      // Ranks can measure their shards only together, once all have the model.
      if (mpi::world_size() > 1) {
        models::load(pending.preview, {.config_overrides = args.model.hf_overrides, .source = *source});
      } else if (const ModelPlan plan = plan_checkpoint(args, pending.preview, *source); !plan.fits()) {
        throw std::runtime_error(plan.shortage +
                                 ". No weights were downloaded, and `sluice plan` says what would fit");
      }
    });
    return true;
  };
  return locate(args.model.model, args.model.revision, true, args.model, check);
}

}  // namespace sluice::llm
