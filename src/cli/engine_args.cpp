#include "cli/engine_args.h"

#include <fmt/core.h>

#include <algorithm>

#include "api/field.h"
#include "cli/kv_transfer_config.h"
#include "cli/speculative_config.h"
#include "cli/values.h"

namespace sluice::cli {
namespace {

template <typename Number>
std::optional<Number> if_given(const Settings& settings, std::string_view flag) {
  if (!settings.given(flag)) return std::nullopt;
  return settings.value(flag).to_number<Number>();
}

SamplingParams generation_overrides(const Settings& settings) {
  const json::value value = settings.value("--override-generation-config");
  const api::Field config(value, "--override-generation-config");
  return {.temperature = config["temperature"].number(0, 1000),
          .top_k = config["top_k"].integer(-1),
          .top_p = config["top_p"].number(1e-9, 1),
          .min_p = config["min_p"].number(0, 1),
          .presence_penalty = config["presence_penalty"].number(-2, 2),
          .frequency_penalty = config["frequency_penalty"].number(-2, 2),
          .repetition_penalty = config["repetition_penalty"].number(0.001, 1000),
          .max_tokens = config["max_new_tokens"].integer(1)};
}

ModelConfig model_config(const Settings& settings) {
  ModelConfig config = model_source(settings);
  config.tokenizer = settings.text("--tokenizer");
  config.tokenizer_revision = settings.text("--tokenizer-revision");
  config.hf_overrides = settings.text("--hf-overrides");
  const std::string runner = settings.text("--runner");
  if (runner == "generate" || runner == "draft") config.runner = ModelConfig::Runner::kGenerate;
  if (runner == "pooling") config.runner = ModelConfig::Runner::kPooling;
  const std::string convert = settings.text("--convert");
  // "reward" is vLLM's older word for it.
  if (convert == "embed" || convert == "reward") config.convert = ModelConfig::Convert::kEmbed;
  if (convert == "classify") config.convert = ModelConfig::Convert::kClassify;
  const std::string dtype = settings.text("--dtype");
  if (dtype == "float32" || dtype == "float") config.dtype = ModelConfig::Dtype::kFloat32;
  if (std::string method = settings.text("--quantization"); method != "None")
    config.quantization = std::move(method);
  if (const int length = settings.integer("--max-model-len"); length > 0) config.max_model_len = length;
  config.allow_long_max_model_len = settings.on("--allow-long-max-model-len");
  config.generation_config = settings.text("--generation-config");
  config.override_generation_config = generation_overrides(settings);
  config.seed = if_given<uint64_t>(settings, "--seed");
  config.max_logprobs = settings.integer("--max-logprobs");
  config.served_model_name = settings.list("--served-model-name");
  if (lower_case(settings.text("--load-format")) == "dummy")
    config.load_format = ModelConfig::LoadFormat::kDummy;
  config.weight_cache_dir = settings.text("--weight-cache-dir");
  config.weight_cache_dir_max_bytes = settings.size("--weight-cache-dir-max-bytes");
  const std::string mode = settings.text("--logprobs-mode");
  config.logprobs_mode = mode == "raw_logits"           ? LogprobsMode::kRawLogits
                         : mode == "processed_logprobs" ? LogprobsMode::kProcessedLogprobs
                         : mode == "processed_logits"   ? LogprobsMode::kProcessedLogits
                                                        : LogprobsMode::kRawLogprobs;
  config.render_only = settings.on("--render-only");
  return config;
}

CacheConfig cache_config(const Settings& settings) {
  const std::string dtype = settings.text("--kv-cache-dtype");
  const bool fp8 = dtype != "auto" && !dtype.ends_with("float16");
  return {.enable_prefix_caching = settings.on("--enable-prefix-caching"),
          .kv_cache_dtype = dtype == "int8_per_token_head" ? CacheConfig::Dtype::kInt8PerTokenHead
                            : fp8                          ? CacheConfig::Dtype::kFp8
                                                           : CacheConfig::Dtype::kAuto,
          .num_gpu_blocks_override = if_given<int>(settings, "--num-gpu-blocks-override"),
          .kv_cache_memory_bytes = if_given<int64_t>(settings, "--kv-cache-memory-bytes"),
          .gpu_memory_utilization = if_given<double>(settings, "--gpu-memory-utilization"),
          .kv_cache_dir = settings.text("--kv-cache-dir"),
          .kv_cache_dir_max_bytes = settings.size("--kv-cache-dir-max-bytes")};
}

SchedulerConfig scheduler_config(const Settings& settings) {
  using Policy = SchedulerConfig::Policy;
  return {.max_num_seqs = std::min(settings.integer("--max-num-seqs"),
                                   if_given<int>(settings, "--max-num-active-seqs").value_or(INT_MAX)),
          .max_num_batched_tokens = if_given<int>(settings, "--max-num-batched-tokens"),
          .max_num_queued_reqs = settings.integer("--max-num-queued-reqs"),
          .policy = settings.text("--scheduling-policy") == "priority" ? Policy::kPriority : Policy::kFcfs,
          .stream_interval = settings.integer("--stream-interval"),
          .async_scheduling = settings.on("--async-scheduling")};
}

// They may come as one JSON list, as from a config file or Python.
std::vector<int> numa_nodes(const Settings& settings) {
  std::vector<int> nodes;
  for (const std::string& text : settings.list("--numa-bind-nodes")) {
    const json::value value = read_loose_json(text);
    for (const json::value& node : value.is_array() ? value.get_array() : json::array(1, value)) {
      if (!node.is_int64() || node.get_int64() < 0 || node.get_int64() > INT_MAX)
        throw UsageError(fmt::format("--numa-bind-nodes must be numbers from 0, but has '{}'", text));
      nodes.push_back(static_cast<int>(node.get_int64()));
    }
  }
  return nodes;
}

DeviceConfig device_config(const Settings& settings) {
  std::string list = settings.text("--device-ids");
  std::erase(list, ' ');
  const std::vector<std::string_view> ids = words(list, ',');
  DeviceConfig config{settings.text("--device"), {ids.begin(), ids.end()}, settings.integer("--threads")};
  config.cpu_offload_gb = if_given<double>(settings, "--cpu-offload-gb");
  config.cpu_bind = settings.text("--cpu-bind");
  if (settings.given("--numa-bind")) config.numa_bind = settings.on("--numa-bind");
  config.numa_bind_nodes = numa_nodes(settings);
  config.numa_bind_cpus = settings.list("--numa-bind-cpus");
  return config;
}

// Of a deployment over several hosts, a process runs its own engines, and a router joins them.
int local_data_parallel_size(const Settings& settings) {
  if (settings.given("--data-parallel-size-local")) return settings.integer("--data-parallel-size-local");
  return settings.given("--data-parallel-rank") ? 1 : settings.integer("--data-parallel-size");
}

ParallelConfig parallel_config(const Settings& settings) {
  return {.tensor_parallel_size = settings.integer("--tensor-parallel-size"),
          .pipeline_parallel_size = settings.integer("--pipeline-parallel-size"),
          .distributed_timeout_seconds = settings.number("--distributed-timeout-seconds"),
          .data_parallel_size = local_data_parallel_size(settings),
          .enable_elastic_ep = settings.on("--enable-elastic-ep"),
          .elastic_ep_max_dp_size = settings.on("--enable-elastic-ep")
                                        ? if_given<int>(settings, "--elastic-ep-max-dp-size")
                                        : std::nullopt,
          .enable_expert_parallel = settings.on("--enable-expert-parallel")};
}

StructuredOutputsConfig structured_outputs_config(const Settings& settings) {
  const json::value value = settings.value("--structured-outputs-config");
  const api::Field given(value, "--structured-outputs-config");
  return {.disable_any_whitespace = given["disable_any_whitespace"].boolean().value_or(false),
          .disable_additional_properties = given["disable_additional_properties"].boolean().value_or(false),
          .enable_in_reasoning = given["enable_in_reasoning"].boolean().value_or(false)};
}

std::map<std::string, std::string> reasoning_effort_map(const Settings& settings) {
  const json::value value = settings.value("--reasoning-effort-map");
  const api::Field given(value, "--reasoning-effort-map");
  std::map<std::string, std::string> efforts;
  if (!given) return efforts;
  for (const auto& entry : value.as_object()) efforts[entry.key()] = given[entry.key()].required().text();
  return efforts;
}

ChatConfig chat_config(const Settings& settings) {
  using Format = ChatConfig::ContentFormat;
  const std::string format = settings.text("--chat-template-content-format");
  const json::value reasoning = settings.value("--reasoning-config");
  const api::Field markers(reasoning, "--reasoning-config");
  return {.chat_template = settings.text("--chat-template"),
          .chat_template_content_format = format == "string"   ? Format::kString
                                          : format == "openai" ? Format::kOpenAi
                                                               : Format::kAuto,
          .default_chat_template_kwargs = settings.text("--default-chat-template-kwargs"),
          .tool_call_parser = settings.text("--tool-call-parser"),
          .reasoning_parser = settings.text("--reasoning-parser"),
          .reasoning_start_str = std::string(markers["reasoning_start_str"].text()),
          .reasoning_end_str = std::string(markers["reasoning_end_str"].text()),
          .exclude_tools_when_tool_choice_none = settings.on("--exclude-tools-when-tool-choice-none"),
          .constrain_tool_calls =
              settings.on("--constrain-tool-calls") || settings.text("--tool-strict-level") != "auto",
          .close_runaway_reasoning = settings.on("--close-runaway-reasoning"),
          .escape_control_tokens = settings.on("--escape-control-tokens"),
          .reasoning_effort_map = reasoning_effort_map(settings),
          .anthropic_disabled_thinking_effort = settings.text("--anthropic-disabled-thinking-effort"),
          .tokenizer_mode = lower_case(settings.text("--tokenizer-mode")),
          .structured_outputs_config = structured_outputs_config(settings),
          .tool_parser_plugin = settings.text("--tool-parser-plugin"),
          .reasoning_parser_plugin = settings.text("--reasoning-parser-plugin"),
          .trust_request_chat_template = settings.on("--trust-request-chat-template")};
}

// NAME=PATH, or a JSON object.
LoraModule read_lora_module(const std::string& entry) {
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

LoraConfig lora_config(const Settings& settings) {
  LoraConfig config{.enable_lora = settings.on("--enable-lora"),
                    .lora_target_modules = settings.list("--lora-target-modules")};
  for (const std::string& entry : settings.list("--lora-modules"))
    config.lora_modules.push_back(read_lora_module(entry));
  return config;
}

MultiModalConfig multimodal_config(const Settings& settings) {
  const json::value limits = settings.value("--limit-mm-per-prompt");
  const api::Field images = api::Field(limits, "--limit-mm-per-prompt")["image"];
  return {.language_model_only = settings.on("--language-model-only"),
          .limit_images_per_prompt = (images.is_object() ? images["count"] : images).integer(0),
          .mm_processor_kwargs = settings.text("--mm-processor-kwargs"),
          .mm_processor_cache_gb = settings.number("--mm-processor-cache-gb"),
          .allowed_media_domains = settings.list("--allowed-media-domains"),
          .allowed_local_media_path = settings.text("--allowed-local-media-path"),
          .max_audio_seconds = settings.integer("--max-audio-seconds")};
}

std::optional<PoolerConfig::PoolingType> read_pooling_type(const api::Field& field) {
  const std::string name = lower_case(field.text());
  if (name == "cls") return PoolerConfig::PoolingType::kCls;
  if (name == "last") return PoolerConfig::PoolingType::kLast;
  if (name == "mean") return PoolerConfig::PoolingType::kMean;
  if (field) field.refuse("CLS, LAST or MEAN");
  return std::nullopt;
}

PoolerConfig pooler_config(const Settings& settings) {
  const json::value value = settings.value("--pooler-config");
  const api::Field given(value, "--pooler-config");
  if (!given) return {};
  PoolerConfig config{
      .pooling_type = read_pooling_type(given["seq_pooling_type"].or_else(given["pooling_type"])),
      .use_activation = given["use_activation"].or_else(given["normalize"]).boolean(),
      .dimensions = given["dimensions"].integer(1),
      .task = std::string(given["task"].text()),
      .enable_chunked_processing = given["enable_chunked_processing"].boolean().value_or(false),
      .max_embed_len = given["max_embed_len"].integer(1)};
  for (const auto& entry : value.as_object()) {
    const std::string_view key = entry.key();
    const bool is_known = key == "pooling_type" || key == "seq_pooling_type" || key == "use_activation" ||
                          key == "normalize" || key == "dimensions" || key == "task" ||
                          key == "enable_chunked_processing" || key == "max_embed_len";
    if (!is_known && given[key] && given[key].value() != false)
      given[key].refuse("left out, as it is not supported");
  }
  return config;
}

ObservabilityConfig observability_config(const Settings& settings) {
  return {.enable_log_requests = settings.on("--enable-log-requests"),
          .enable_log_outputs = settings.on("--enable-log-outputs"),
          .max_log_len = if_given<int>(settings, "--max-log-len"),
          .record = settings.text("--record"),
          .replay = settings.text("--replay"),
          .kv_cache_metrics = settings.on("--kv-cache-metrics"),
          .kv_cache_metrics_sample = settings.number("--kv-cache-metrics-sample")};
}

}  // namespace

ModelConfig model_source(const Settings& settings) {
  const std::string token = settings.text("--hf-token");
  // In a config file, `hf-token: true` means the token that is stored.
  return {.model = settings.text("--model"),
          .revision = settings.text("--revision"),
          .download_dir = settings.text("--download-dir"),
          .hf_token = token == "true" ? "" : token};
}

EngineArgs engine_args(const Settings& settings) {
  return {.model = model_config(settings),
          .cache = cache_config(settings),
          .scheduler = scheduler_config(settings),
          .device = device_config(settings),
          .parallel = parallel_config(settings),
          .speculative = speculative_config(settings),
          .chat = chat_config(settings),
          .lora = lora_config(settings),
          .multimodal = multimodal_config(settings),
          .pooler = pooler_config(settings),
          .observability = observability_config(settings),
          .kv_transfer = kv_transfer_config(settings)};
}

}  // namespace sluice::cli
