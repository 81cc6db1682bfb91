#include "llm/validation/engine_args.h"

#include <fmt/format.h>

#include <algorithm>

#include "chat/dialects/dialect_file.h"
#include "chat/parse.h"
#include "llm/loading/compute_threads.h"
#include "llm/validation/checks.h"
#include "llm/validation/requests.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

void check_double(const std::string& field, std::optional<double> value, double min, double max) {
  if (!value || (*value >= min && *value <= max)) return;
  refuse(field, fmt::format("a number from {} to {}", min, max), fmt::format("{}", *value));
}

void check_parser(const std::string& field, const std::string& name,
                  const std::vector<std::string_view>& known) {
  if (name.empty() || std::ranges::find(known, name) != known.end()) return;
  refuse(field, fmt::format("empty, or one of {}", fmt::join(known, ", ")), quote(name));
}

void validate_model(const ModelConfig& model) {
  if (model.model.empty()) refuse("model.model", "a hub id, a folder or a GGUF file", quote(model.model));
  check_json_object("model.hf_overrides", model.hf_overrides);
  check_integer("model.max_model_len", model.max_model_len, 1);
  check_integer("model.max_logprobs", model.max_logprobs, -1);
  check_integer("model.override_generation_config.max_tokens", model.override_generation_config.max_tokens,
                1);
  validate(model.override_generation_config, "model.override_generation_config.");
}

void validate_cache(const CacheConfig& cache) {
  check_integer("cache.num_gpu_blocks_override", cache.num_gpu_blocks_override, 1);
  check_integer("cache.kv_cache_memory_bytes", cache.kv_cache_memory_bytes, 1);
  check_double("cache.gpu_memory_utilization", cache.gpu_memory_utilization, 1e-6, 1);
  check_integer("cache.kv_cache_dir_max_bytes", cache.kv_cache_dir_max_bytes, 1);
}

void validate_device(const DeviceConfig& device) {
  check_integer("device.threads", device.threads, 0, 1024);
  check_double("device.cpu_offload_gb", device.cpu_offload_gb, 0, 1 << 20);
  check_integer("device.cpu_ranks", device.cpu_ranks, 1, 1024);
  check_integer("device.cpu_rank", device.cpu_rank, 0, device.cpu_ranks - 1);
  try {
    cpu_binding(device).check();
  } catch (const std::invalid_argument& error) {
    throw ConfigError(error.what());
  }
}

void validate_scheduler(const SchedulerConfig& scheduler) {
  check_integer("scheduler.max_num_seqs", scheduler.max_num_seqs, 1, 4096);
  check_integer("scheduler.max_num_batched_tokens", scheduler.max_num_batched_tokens, 1);
  check_integer("scheduler.max_num_queued_reqs", scheduler.max_num_queued_reqs, 1);
  check_integer("scheduler.stream_interval", scheduler.stream_interval, 1);
}

void validate_parallel(const ParallelConfig& parallel) {
  check_integer("parallel.tensor_parallel_size", parallel.tensor_parallel_size, 1, 1024);
  check_integer("parallel.pipeline_parallel_size", parallel.pipeline_parallel_size, 1, 1024);
  check_double("parallel.distributed_timeout_seconds", parallel.distributed_timeout_seconds, 1, INT_MAX);
  check_integer("parallel.data_parallel_size", parallel.data_parallel_size, 1, 1024);
  check_integer("parallel.elastic_ep_max_dp_size", parallel.elastic_ep_max_dp_size,
                parallel.data_parallel_size, 1024);
}

void validate_kv_transfer(const KvTransferConfig& config) {
  using Connector = KvTransferConfig::Connector;
  check_integer("kv_transfer.side_channel_port", config.side_channel_port, 1, UINT16_MAX);
  check_integer("kv_transfer.kv_buffer_size", config.kv_buffer_size, 1);
  check_double("kv_transfer.timeout_seconds", config.timeout_seconds, 0.001, 3600);
  check_integer("kv_transfer.valkey_ttl_seconds", config.valkey_ttl_seconds, 1);
  if (config.kv_connector == (config.valkey_url.empty() ? Connector::kValkey : Connector::kNone))
    refuse("kv_transfer.valkey_url", "given with kValkey, and empty with kNone", quote(config.valkey_url));
}

void validate_speculative(const SpeculativeConfig& speculative) {
  constexpr int kMaxTokens = 64;
  using enum SpeculativeConfig::Method;
  const bool needs_model = speculative.method == kDraftModel || speculative.method == kEagle3;
  if (speculative.method != kMtp && needs_model == speculative.model.empty()) {
    refuse("speculative.model",
           needs_model ? "given with kDraftModel and kEagle3"
                       : "empty unless the method is kDraftModel, kMtp or kEagle3",
           quote(speculative.model));
  }
  check_integer("speculative.num_speculative_tokens", speculative.num_speculative_tokens, 1, kMaxTokens);
  check_integer("speculative.prompt_lookup_min", speculative.prompt_lookup_min, 1, kMaxTokens);
  const bool is_lookup = speculative.method == kNgram || speculative.method == kSuffix;
  check_integer("speculative.prompt_lookup_max", speculative.prompt_lookup_max,
                speculative.prompt_lookup_min.value_or(is_lookup ? 1 : 0), kMaxTokens);
  check_integer("speculative.suffix_decoding_max_tree_depth", speculative.suffix_decoding_max_tree_depth, 1,
                1024);
  check_integer("speculative.suffix_decoding_max_cached_requests",
                speculative.suffix_decoding_max_cached_requests, 0);
  check_integer("speculative.suffix_decoding_corpus_tokens", speculative.suffix_decoding_corpus_tokens, 0,
                1 << 26);
}

void validate_chat(const ChatConfig& chat) {
  check_json_object("chat.default_chat_template_kwargs", chat.default_chat_template_kwargs);
  std::vector<std::filesystem::path> files = {chat.tool_parser_plugin, chat.reasoning_parser_plugin};
  std::erase(files, std::filesystem::path());
  const std::vector<chat::Dialect> plugins = chat::read_dialect_files(files);
  check_parser("chat.tool_call_parser", chat.tool_call_parser, chat::tool_call_parser_names(plugins));
  check_parser("chat.reasoning_parser", chat.reasoning_parser, chat::reasoning_parser_names(plugins));
}

void validate_multimodal(const MultiModalConfig& multimodal) {
  check_integer("multimodal.limit_images_per_prompt", multimodal.limit_images_per_prompt, 0);
  check_json_object("multimodal.mm_processor_kwargs", multimodal.mm_processor_kwargs);
  check_double("multimodal.mm_processor_cache_gb", multimodal.mm_processor_cache_gb, 0, 4096);
  check_integer("multimodal.max_audio_seconds", multimodal.max_audio_seconds, 1, 36000);
}

}  // namespace

void validate(const EngineArgs& args) {
  try {
    validate_model(args.model);
    validate_cache(args.cache);
    validate_scheduler(args.scheduler);
    validate_device(args.device);
    check_integer("model.weight_cache_dir_max_bytes", args.model.weight_cache_dir_max_bytes, 1);
    validate_parallel(args.parallel);
    validate_kv_transfer(args.kv_transfer);
    validate_speculative(args.speculative);
    validate_chat(args.chat);
    validate_multimodal(args.multimodal);
    check_integer("pooler.dimensions", args.pooler.dimensions, 1);
    check_integer("pooler.max_embed_len", args.pooler.max_embed_len, 1);
    if (args.pooler.max_embed_len && !args.pooler.enable_chunked_processing)
      refuse("pooler.max_embed_len", "left out without enable_chunked_processing",
             std::to_string(*args.pooler.max_embed_len));
    check_integer("observability.max_log_len", args.observability.max_log_len, 0);
    check_double("observability.kv_cache_metrics_sample", args.observability.kv_cache_metrics_sample, 0, 1);
  } catch (const RequestError& error) {
    throw ConfigError(error.what());
  }
}

}  // namespace sluice::llm
