// What an LLM loads, and how it runs it. A field has the name and the default of its flag in `sluice serve`,
// and so vLLM's where vLLM has one. docs/flags.md describes them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sluice/kv_transfer.h"
#include "sluice/sampling_params.h"

namespace sluice {

struct ModelConfig {
  enum class Dtype { kAuto, kFloat32 };
  enum class Runner { kAuto, kGenerate, kPooling };
  enum class Convert { kAuto, kEmbed, kClassify };
  enum class LoadFormat { kAuto, kDummy };

  std::string model;  // a hub id, a folder or a GGUF file
  std::string revision = "main";
  std::string tokenizer;  // empty: the model's own
  std::string tokenizer_revision = "main";
  std::filesystem::path download_dir;  // empty: the cache under HF_HOME
  std::string hf_token;                // empty: HF_TOKEN, or the stored token
  std::string hf_overrides;            // a JSON object that is merged into config.json, or empty
  Runner runner = Runner::kAuto;
  Convert convert = Convert::kAuto;
  Dtype dtype = Dtype::kAuto;
  std::string quantization;          // "int8" or "int4" quantizes at load
  std::optional<int> max_model_len;  // unset: the model's own, or what fits in memory
  bool allow_long_max_model_len = false;
  // Where sampling defaults come from: "auto" for the model, "vllm" for neutral ones, or a folder.
  std::string generation_config = "auto";
  // Its temperature, top_k, top_p, min_p and penalties replace those defaults. Its max_tokens caps every
  // output.
  SamplingParams override_generation_config;
  std::optional<uint64_t> seed;                // seeds the requests that bring no seed
  int max_logprobs = 20;                       // -1 for no limit
  std::vector<std::string> served_model_name;  // empty: `model`. No LoRA adapter may have one of these names.
  LoadFormat load_format = LoadFormat::kAuto;  // kDummy makes up the weights, and needs only config.json
  std::filesystem::path weight_cache_dir;      // keeps the CPU backend's packed weights across restarts
  int64_t weight_cache_dir_max_bytes = int64_t{64} << 30;
  LogprobsMode logprobs_mode = LogprobsMode::kRawLogprobs;
  bool render_only = false;  // loads no weights, and so can render and parse but not generate
};

struct CacheConfig {
  // kInt8PerTokenHead is for x86-64 CPUs. Elsewhere, and in a latent or sparse cache, it stores fp8.
  enum class Dtype { kAuto, kFp8, kInt8PerTokenHead };

  bool enable_prefix_caching = true;
  Dtype kv_cache_dtype = Dtype::kAuto;
  // The first of these three that is set sizes the cache. With none, it takes half of what the weights leave.
  std::optional<int> num_gpu_blocks_override;
  std::optional<int64_t> kv_cache_memory_bytes;
  std::optional<double> gpu_memory_utilization;
  std::filesystem::path kv_cache_dir;  // keeps prefixes across restarts
  int64_t kv_cache_dir_max_bytes = int64_t{16} << 30;
};

struct SchedulerConfig {
  enum class Policy { kFcfs, kPriority };

  int max_num_seqs = 256;
  std::optional<int> max_num_batched_tokens;  // the backend sets the default, and a cap
  int max_num_queued_reqs = 4096;             // sequences, running or waiting
  Policy policy = Policy::kFcfs;
  int stream_interval = 1;
  bool async_scheduling = true;  // on one NVIDIA GPU, the next step is submitted while the last one runs
};

struct DeviceConfig {
  // "auto", "cpu", a driver such as "cuda", or names from `sluice devices` with commas between.
  std::string device = "auto";
  std::vector<std::string> device_ids;  // GPUs by number, such as "0"
  // 0 takes what the affinity mask and the cgroup allow. A process has one pool of compute threads, so this
  // has no effect while another LLM exists.
  int threads = 0;
  // GiB of each GPU's experts that run on the CPU. Unset: as many as make a model fit that otherwise would
  // not.
  std::optional<double> cpu_offload_gb;
  // "auto", "nobind", or the CPUs to run one thread on each, such as "0-15,32", with "|" between ranks.
  std::string cpu_bind = "auto";
  std::optional<bool> numa_bind;  // unset: where the threads take at least half of the cores
  std::vector<int> numa_bind_nodes;
  std::vector<std::string> numa_bind_cpus;
  // This engine takes one of `cpu_ranks` equal shares of the cores, and its entries of the lists above.
  int cpu_rank = 0;
  int cpu_ranks = 1;
};

struct ParallelConfig {
  int tensor_parallel_size = 1;
  int pipeline_parallel_size = 1;
  double distributed_timeout_seconds = 60;
  int data_parallel_size = 1;
  bool enable_elastic_ep = false;  // lets data_parallel_size change while requests run
  std::optional<int> elastic_ep_max_dp_size;
  bool enable_expert_parallel = false;  // each tensor-parallel rank has whole experts
};

struct SpeculativeConfig {
  // kAuto is kSuffix, and the checkpoint's MTP head if it has one. kNone is --no-speculation. Suffix lookup
  // also runs beside kDraftModel, kMtp and kEagle3.
  enum class Method { kNone, kNgram, kDraftModel, kAuto, kSuffix, kMtp, kEagle3 };

  Method method = Method::kAuto;
  std::string model;  // with kDraftModel and kEagle3, and with kMtp for a head that is not in the checkpoint
  std::string revision = "main";
  std::optional<int>
      num_speculative_tokens;               // the longest draft; unset: 31 for kSuffix, and 5 for the others
  std::optional<int> prompt_lookup_min;     // the shortest match; unset: 2 for kNgram, and else 1
  std::optional<int> prompt_lookup_max;     // 0 turns lookup off; otherwise it caps that default
  int suffix_decoding_max_tree_depth = 64;  // the most tokens that a match is compared over
  // The bounds on the earlier replies that are kept. With either at 0, a request is looked up only in itself.
  int suffix_decoding_max_cached_requests = 10000;
  int suffix_decoding_corpus_tokens = 1 << 20;
};

struct StructuredOutputsConfig {
  bool disable_any_whitespace = false;         // JSON has no white space outside its strings
  bool disable_additional_properties = false;  // an object that lists its properties gets no others
  bool enable_in_reasoning = false;            // the format applies from the first token
};

struct ChatConfig {
  enum class ContentFormat { kAuto, kString, kOpenAi };

  std::string chat_template;  // a template or its file, in place of the checkpoint's
  ContentFormat chat_template_content_format = ContentFormat::kAuto;
  std::string default_chat_template_kwargs;  // a JSON object, or empty
  std::string tool_call_parser;              // empty: detected from the template
  std::string reasoning_parser;              // likewise
  std::string reasoning_start_str;
  std::string reasoning_end_str;
  bool exclude_tools_when_tool_choice_none = false;
  bool constrain_tool_calls = true;
  bool close_runaway_reasoning = true;
  bool escape_control_tokens = true;
  std::map<std::string, std::string> reasoning_effort_map;  // a request's effort, to the template's
  std::string anthropic_disabled_thinking_effort = "auto";  // or "none" or "low"
  std::string tokenizer_mode = "auto";  // "deepseek_v32" or "deepseek_v4" renders prompts in that format
  StructuredOutputsConfig structured_outputs_config;
  std::filesystem::path tool_parser_plugin;  // a YAML file of dialects
  std::filesystem::path reasoning_parser_plugin;
  bool trust_request_chat_template = false;
};

struct LoraModule {
  std::string name;  // for GenerateRequest::adapter
  std::string path;  // a folder or a hub id
};

struct LoraConfig {
  bool enable_lora = false;  // implied by `lora_modules`
  std::vector<LoraModule> lora_modules;
  std::vector<std::string> lora_target_modules;  // such as "o_proj"; empty: all that an adapter has
};

struct MultiModalConfig {
  bool language_model_only = false;
  std::optional<int> limit_images_per_prompt;
  std::string mm_processor_kwargs;  // a JSON object, or empty
  double mm_processor_cache_gb = 1;
  std::vector<std::string> allowed_media_domains;
  std::filesystem::path allowed_local_media_path;
  int max_audio_seconds = 3600;
};

// Each replaces the model's own setting.
struct PoolerConfig {
  enum class PoolingType { kCls, kLast, kMean };

  std::optional<PoolingType> pooling_type;
  std::optional<bool> use_activation;
  std::optional<int> dimensions;
  std::string
      task;  // of /pooling when a request names none, such as "token_embed"; empty for the model's own
  // A text to embed that passes the context is embedded in chunks, which are averaged.
  bool enable_chunked_processing = false;
  std::optional<int> max_embed_len;  // the most tokens of such a text
};

struct ObservabilityConfig {
  bool enable_log_requests = false;
  bool enable_log_outputs = false;
  std::optional<int> max_log_len;
  std::filesystem::path record;  // each raw output is appended to this JSON Lines file
  std::filesystem::path replay;  // outputs come from such a file, and no weights are loaded
  bool kv_cache_metrics = false;
  double kv_cache_metrics_sample = 0.01;  // the share of blocks that those metrics follow
};

struct EngineArgs {
  ModelConfig model;
  CacheConfig cache;
  SchedulerConfig scheduler;
  DeviceConfig device;
  ParallelConfig parallel;
  SpeculativeConfig speculative;
  ChatConfig chat;
  LoraConfig lora;
  MultiModalConfig multimodal;
  PoolerConfig pooler;
  ObservabilityConfig observability;
  KvTransferConfig kv_transfer;
};

}  // namespace sluice
