#include "server/serving.h"

#include <fmt/format.h>

#include <algorithm>

#include "api/hosted_tools.h"
#include "llm/data_parallel/total_stats.h"
#include "server/tools/loop.h"

namespace sluice::server {
namespace {

llm::Hooks reporting_to(Metrics& metrics, llm::Hooks hooks) {
  hooks.stat_logger = &metrics;
  return hooks;
}

}  // namespace

bool ModelCard::has_task(std::string_view task) const { return std::ranges::count(tasks, task) > 0; }

Serving::Serving(ModelSpec spec, const Services& services)
    : options_(std::move(spec.options)),
      pinned_(spec.pinned),
      services_(services),
      metrics_(name()),
      reloader_(spec.args, reporting_to(metrics_, std::move(spec.hooks)), std::move(spec.load)),
      card_{.root = spec.args.model.model,
            .takes_adapters = spec.args.lora.enable_lora,
            .has_disk_cache = !spec.args.cache.kv_cache_dir.empty()},
      unloaded_adapters_(spec.args.lora.lora_modules) {}

// Under the lock.
std::vector<LoraModule> Serving::adapters() const {
  if (!llm_ || async_llm().loras() == nullptr) return unloaded_adapters_;
  std::vector<LoraModule> modules;
  for (const llm::LoraAdapter& adapter : async_llm().loras()->list())
    modules.push_back({adapter.name, adapter.source});
  return modules;
}

ModelCard Serving::card() const {
  const std::lock_guard lock(mutex_);
  return card_;
}

std::vector<LoraModule> Serving::adapter_list() const {
  const std::lock_guard lock(mutex_);
  return adapters();
}

std::vector<std::string> Serving::served_names() const {
  std::vector<std::string> names = options_.model_names;
  for (LoraModule& adapter : adapter_list()) names.push_back(std::move(adapter.name));
  return names;
}

engine::Stats Serving::stats() const {
  const std::lock_guard lock(mutex_);
  engine::Stats stats = llm_ ? async_llm().engine().stats() : engine::Stats();
  llm::add_counters(stats, earlier_stats_);
  stats.paused = stats.paused || paused;
  return stats;
}

CacheInfo Serving::cache_info() const {
  const std::lock_guard lock(mutex_);
  if (!llm_) return {};
  const llm::AsyncLLM& model = async_llm();
  const llm::KvCacheInfo& cache = model.kv_cache();
  CacheInfo info{cache.block_size, cache.num_blocks, cache.enable_prefix_caching,
                 cache.block_size > 0 ? options_.cache_dtype : ""};
  if (const llm::ImageProcessor* images = model.inputs().images()) {
    info.image_queries = images->cache_queries();
    info.image_hits = images->cache_hits();
  }
  // A batch may hold every loaded adapter.
  if (model.loras() != nullptr) info.max_loras = std::max<int>(std::ssize(model.loras()->list()), 1);
  info.max_model_len = model.inputs().max_model_len();
  return info;
}

int Serving::open_sequences() const {
  const std::lock_guard lock(mutex_);
  return llm_ ? async_llm().queue().size() : 0;
}

void Serving::describe(const llm::ModelPlan& plan, int max_model_len) {
  const std::lock_guard lock(mutex_);
  card_.tasks = plan.tasks;
  card_.max_model_len = max_model_len;
  card_.takes_images = plan.takes_images;
}

void Serving::load(const llm::ReloadOptions& options) {
  LLM loaded = reloader_.load(options);
  const std::lock_guard lock(mutex_);
  const llm::AsyncLLM& model = llm_.emplace(std::move(loaded)).impl();
  card_.tasks = model.supported_tasks();
  card_.max_model_len = model.inputs().max_model_len();
  card_.takes_images = model.inputs().images() != nullptr;
  card_.takes_adapters = model.loras() != nullptr;
  card_.supports_infill = model.inputs().chat().supports_infill();
}

void Serving::unload() {
  std::optional<LLM> unloaded;
  {
    const std::lock_guard lock(mutex_);
    reloader_.keep_adapters(*llm_);
    unloaded_adapters_ = adapters();
    llm::add_counters(earlier_stats_, async_llm().engine().stats());
    unloaded.swap(llm_);
  }
  unloaded.reset();
  llm::release_freed_memory();
}

RequestError unknown_model(std::string_view model, const std::vector<std::string>& names) {
  return {"model",
          fmt::format("The model {} does not exist. This server has: {}", api::excerpt(model),
                      fmt::join(names, ", ")),
          ErrorKind::kNotFound};
}

SelectedModel Serving::select_model(const api::Field& body) const {
  const std::string_view model = body["model"].text();
  const std::vector<std::string> names = served_names();
  const auto named = std::ranges::find(names, model);
  if (!model.empty() && !options_.any_model_name && named == names.end()) throw unknown_model(model, names);
  SelectedModel selected{{.model = std::string(model.empty() ? names.front() : model.substr(0, 1024)),
                          .force_usage = options_.force_usage,
                          .tokens_as_ids = options_.tokens_as_ids,
                          .prompt_tokens_details = options_.prompt_tokens_details,
                          .takes_images = async_llm().inputs().images() != nullptr,
                          .chat_template = async_llm().inputs().chat().chat_template(),
                          .per_request_metrics = options_.per_request_metrics,
                          .has_parser = async_llm().inputs().chat().has_parser(),
                          .sampling_masks = options_.sampling_masks}};
  if (services_.tool_servers != nullptr) selected.context.hosted_tools = services_.tool_servers->tools();
  if (named != names.end() && named - names.begin() >= std::ssize(options_.model_names))
    selected.adapter = model;
  return selected;
}

llm::RecordedRequest Serving::recorded(std::string_view route, const api::Field& body) const {
  return {std::string(route),
          async_llm().args().observability.record.empty() ? "" : api::to_json(body.value())};
}

std::unique_ptr<RequestStream> Serving::submit(const GenerateRequest& request, bool streamed, Origin origin) {
  llm::SubmitOptions options{streamed, std::move(origin.recorded)};
  options.request_id = std::move(origin.reply_id);
  if (services_.tracer != nullptr && is_sampled(origin.trace)) {
    options.on_finish = [this, trace = std::make_shared<const TraceContext>(std::move(origin.trace))](
                            const llm::FinishedRequestStats& stats) {
      services_.tracer->add({trace, stats, std::chrono::system_clock::now()});
    };
  }
  if (!api::offers_hosted_tools(request)) return async_llm().submit(request, std::move(options));
  // The loop may outlive its stream, while a tool runs.
  auto start_turn = [this, lease = std::move(origin.lease), options = std::move(options)](
                        const GenerateRequest& turn) { return async_llm().submit(turn, options); };
  return start_tool_loop(request, std::move(start_turn), *services_.tool_servers,
                         std::move(origin.tool_headers), services_.tool_threads, async_llm().queue());
}

}  // namespace sluice::server
