// The table of flags, first part: those that work.
#include "cli/serve_flags.h"

namespace sluice::cli {
namespace {

using enum FlagType;

constexpr std::string_view kBytes = "1 9000000000000000000";

Flag alias(std::string_view spellings, std::string_view target) {
  return {.spellings = spellings, .type = kOptionalText, .target = target};
}

Flag switch_alias(std::string_view spellings, std::string_view target) {
  return {.spellings = spellings, .type = kSwitch, .target = target};
}

FlagSection model_flags() {
  return {
      "Model",
      {
          {"--model", kText, "", "A hub id, a folder or a GGUF file. The first bare argument sets it too."},
          {"--revision", kText, "main", "The hub branch, tag or commit."},
          {"--tokenizer", kText, "", "A hub id or folder to take the tokenizer and template from."},
          {"--tokenizer-revision", kText, "main", "The revision of --tokenizer."},
          {"--tokenizer-mode", kText, "auto",
           "deepseek_v32, deepseek_v4 and qwen4 write prompts in that format, in place of the checkpoint's "
           "template. Any other mode is auto."},
          {"--load-format", kText, "auto",
           "dummy makes up the weights. Every other format reads the checkpoint's safetensors or GGUF "
           "files."},
          {"--download-dir", kText, "", "The hub cache, in place of the one under HF_HOME."},
          {"--hf-token", kOptionalText, "", "The hub token, in place of HF_TOKEN."},
          {"--hf-overrides", kJson, "", "Merged into the model's config.json."},
          {"--dtype", kText, "auto",
           "float32 multiplies in f32 throughout. The others keep the checkpoint's weights as they are.",
           "auto bfloat16 float float16 float32 half"},
          {"--quantization -q", kText, "",
           "int8 or int4 quantizes at load; fp8 and vLLM's other online methods use the nearer. A quantized "
           "checkpoint needs no flag."},
          {"--max-model-len", kSize, "auto",
           "The most tokens in a prompt and its reply. auto is the model's own, or what fits in memory.",
           "-1"},
          {"--allow-long-max-model-len", kSwitch, "", "Lets --max-model-len exceed the model's own."},
          {"--generation-config", kText, "auto",
           "Where sampling defaults come from: auto for the model, vllm for neutral ones, or a folder."},
          {"--override-generation-config", kJson, "",
           "Sampling defaults. Its max_new_tokens caps every reply."},
          {"--seed", kInteger, "", "Seeds the requests that bring no seed.", "0 9223372036854775807"},
          {"--max-logprobs", kInteger, "20", "The most alternatives for each token; -1 for no limit.", "-1"},
          {"--logprobs-mode", kText, "raw_logprobs",
           "What replies give as logprobs. Processed ones come after penalties, masks, temperature, top_k "
           "and top_p.",
           "raw_logprobs raw_logits processed_logprobs processed_logits"},
          {"--return-sampling-mask", kSwitch, "",
           "/inference/v1/generate lists the tokens that each draw was from."},
      }};
}

FlagSection engine_flags() {
  return {
      "Engine and cache",
      {
          {"--threads", kInteger, "0",
           "Compute threads; 0 takes the physical cores that the affinity mask and the cgroup allow.",
           "0 1024"},
          {"--max-num-seqs", kSize, "256", "The most sequences that run at once.", "1 4096"},
          {"--max-num-active-seqs", kSize, "", "Lowers that number.", "1"},
          {"--max-num-batched-tokens", kSize, "512",
           "The most tokens in one step. The backend sets the default and a cap, which is 4096 on a CPU.",
           "1"},
          {"--max-num-queued-reqs", kSize, "4096",
           "The most sequences running or waiting. Further requests get 429.", "1"},
          {"--scheduling-policy", kText, "fcfs", "priority runs requests with a lower `priority` first.",
           "fcfs priority"},
          {"--async-scheduling", kSwitch, "on",
           "On one NVIDIA GPU, submits the next step while the last one runs. Replies are the same without."},
          {"--enable-prefix-caching", kSwitch, "on", "Reuses the work on prompts' shared beginnings."},
          {"--gpu-memory-utilization --device-memory-utilization", kNumber, "",
           "The share of available memory for weights and cache. Unset, the cache takes half of what the "
           "weights leave, or up to 0.9 if one context needs that.",
           "0.000001 1"},
          {"--kv-cache-memory-bytes --kv-cache-memory", kSize, "",
           "The cache's size, in place of that share.", kBytes},
          {"--num-gpu-blocks-override", kSize, "", "The cache's size in blocks of 32 tokens.", "1"},
          {"--kv-cache-dtype", kText, "auto",
           "auto, bfloat16 and float16 store 16 bits. int8_per_token_head is the fastest on x86-64 CPUs. The "
           "others store fp8 (E4M3).",
           "auto bfloat16 float16 fp8 fp8_ds_mla fp8_e4m3 fp8_e5m2 fp8_inc fp8_per_token_head "
           "int4_per_token_head int8_per_token_head mxfp4_mla nvfp4 nvfp4_4over6 nvfp4_4over6_swa_fp8 "
           "nvfp4_ds_mla nvfp4_swa_fp8 octave_k3v3 octave_k3v3_compact octave_k3v4 turboquant_3bit_nc "
           "turboquant_4bit_nc turboquant_k3v4_nc turboquant_k8v4 ultraquant_4bit"},
          {"--weight-cache-dir", kText, "",
           "A folder that keeps the CPU's packed weights, for a fast start."},
          {"--weight-cache-dir-max-bytes", kSize, "64G", "The cap on that folder.", kBytes},
          {"--kv-cache-dir", kText, "", "A folder that keeps prefixes across restarts."},
          {"--kv-cache-dir-max-bytes", kSize, "16G", "The cap on that folder.", kBytes},
          {"--speculation", kSwitch, "on",
           "Drafts tokens by lookup, and with the checkpoint's MTP head. Replies stay the same."},
          {"--speculative-config -sc", kJson, "",
           "`method` (suffix, ngram, mtp, eagle3 or draft_model), `model`, `num_speculative_tokens`, and the "
           "other "
           "keys in docs/speculation.md."},
      }};
}

FlagSection chat_flags() {
  return {
      "Chat, tools and reasoning",
      {
          {"--chat-template", kText, "", "A template, or its file, in place of the checkpoint's."},
          {"--chat-template-content-format", kText, "auto",
           "Whether the template gets content as a string or as parts.", "auto openai string"},
          {"--default-chat-template-kwargs", kJson, "",
           "Template variables for every request. A request's own win."},
          {"--tool-call-parser", kText, "",
           "The dialect of tool calls, in place of the one detected from the template."},
          {"--reasoning-parser", kText, "", "The reasoning markers, likewise."},
          {"--tool-parser-plugin", kText, "", "A YAML file of more dialects, which are detected first."},
          {"--reasoning-parser-plugin", kText, "", "Another such file."},
          {"--reasoning-config", kJson, "", "`reasoning_start_str` and `reasoning_end_str`."},
          {"--reasoning-effort-map", kJson, "",
           "Rewrites a request's reasoning effort, such as `high`, to a word for the template."},
          {"--anthropic-disabled-thinking-effort", kText, "auto",
           "The effort for Anthropic's `thinking: disabled`. auto is none, or the lowest that the template "
           "takes.",
           "auto low none"},
          {"--structured-outputs-config", kJson, "",
           "`disable_any_whitespace`, `disable_additional_properties`, `enable_in_reasoning` and "
           "`reasoning_parser`. Every `backend` is llguidance."},
          {"--tool-strict-level", kText, "auto",
           "function and parameter hold calls to their schemas even with --no-constrain-tool-calls.",
           "auto function parameter"},
          {"--exclude-tools-when-tool-choice-none", kSwitch, "",
           "Leaves the tools out of the prompt under `tool_choice: none`."},
          {"--constrain-tool-calls", kSwitch, "on",
           "Holds a call that the model opens to an offered tool and its schema."},
          {"--close-runaway-reasoning", kSwitch, "on",
           "Closes reasoning that loops or would leave no room for an answer."},
          {"--escape-control-tokens", kSwitch, "on", "Control tokens spelled inside a message stay text."},
          {"--trust-request-chat-template", kSwitch, "", "Lets a request bring its own `chat_template`."},
          {"--tool-server", kText, "",
           "MCP servers whose tools /v1/responses may run: URLs or HOST:PORT, with commas between."},
          {"--tool-server-headers", kJson, "",
           R"(HTTP headers for each of those, by its address: {"ADDRESS": {"Authorization": "Bearer KEY"}}.)"},
          {"--max-tool-calls", kInteger, "32", "The most calls to them in one response.", "1"},
          {"--tool-timeout", kInteger, "120", "Seconds that such a call may take.", "1 86400"},
      }};
}

FlagSection pooling_flags() {
  return {
      "Embedding, classifying and scoring",
      {
          {"--runner", kText, "auto",
           "pooling serves a model that generates text as an embedder. draft is the same as generate.",
           "auto draft generate pooling"},
          {"--convert", kText, "auto",
           "embed or reward leaves out a model's own head, and serves embeddings. classify needs such a "
           "head.",
           "auto classify embed none reward"},
          {"--pooler-config", kJson, "",
           "`pooling_type` (CLS, LAST or MEAN), `use_activation`, `dimensions` and `task`, in place of the "
           "model's. `enable_chunked_processing` embeds texts of up to `max_embed_len` tokens."},
      }};
}

FlagSection adapter_flags() {
  return {
      "LoRA adapters",
      {
          {"--enable-lora", kSwitch, "", "Lets a request name an adapter as its `model`."},
          {"--lora-modules", kList, "",
           "Adapters to load: NAME=PATH, or JSON with `name` and `path`. A path may be a hub id."},
          {"--lora-target-modules", kList, "",
           "Applies adapters to these modules only, such as o_proj or qkv_proj."},
          {"--enable-lora-routes", kSwitch, "", "Serves /v1/load_lora_adapter and /v1/unload_lora_adapter."},
      }};
}

FlagSection media_flags() {
  return {
      "Sound and images",
      {
          {"--max-audio-seconds", kInteger, "3600", "The longest sound that a request may bring.", "1 36000"},
          {"--language-model-only", kSwitch, "",
           "Leaves out the image encoder: an image becomes a placeholder."},
          {"--allowed-media-domains", kList, "",
           "The hosts that images may be fetched from, and the private addresses or ranges that they may "
           "have. Unset, none."},
          {"--allowed-local-media-path", kText, "",
           "The folder that `file:` URLs may point into. Unset, none."},
          {"--limit-mm-per-prompt", kJson, "", "`image`: the most images in a prompt."},
          {"--mm-processor-kwargs", kJson, "",
           "An image's size: `min_pixels` and `max_pixels` for Qwen3.5, `max_soft_tokens` for Gemma 4."},
          {"--mm-processor-cache-gb", kNumber, "1", "GiB of images that are kept encoded.", "0 4096"},
      }};
}

FlagSection api_flags() {
  return {
      "APIs",
      {
          {"--served-model-name", kList, "", "The names that requests may use, in place of MODEL."},
          {"--any-model-name", kSwitch, "", "Answers whatever model a request names."},
          {"--stream-interval", kInteger, "1", "Tokens in each streamed event after the first.", "1"},
          {"--sse-keep-alive-interval", kNumber, "10",
           "Seconds of silence before a stream gets a keep-alive; 0 for never."},
          {"--enable-force-include-usage", kSwitch, "",
           "Streams carry usage whether or not it is asked for."},
          {"--enable-prompt-tokens-details", kSwitch, "",
           "Messages counts the tokens that it adds to the cache apart from `input_tokens`."},
          {"--enable-prompt-token-ids", kSwitch, "",
           "A chat may bring its prompt as `kv_transfer_params.prompt_token_ids`, as with NixlConnector."},
          {"--enable-per-request-metrics", kSwitch, "", "Replies carry their request's times in `metrics`."},
          {"--return-tokens-as-token-ids", kSwitch, "", "Logprobs name tokens as `token_id:N`."},
          {"--enable-request-id-headers", kSwitch, "",
           "Every response has X-Request-Id. A client's own is always returned."},
          {"--response-store", kText, "",
           "The SQLite file of stored responses. Unset, sluice/responses.db under XDG_STATE_HOME or "
           "~/.local/state. none stores nothing."},
          {"--response-store-max-age", kInteger, "2592000", "Seconds that a stored response is kept.", "1"},
          {"--response-store-max-bytes", kSize, "1G", "The oldest responses are dropped beyond this.",
           kBytes},
          {"--record", kText, "", "Appends each request and its raw output to this JSON Lines file."},
          {"--replay", kText, "", "Answers from such a file, and loads no weights."},
          {"--render-only", kSwitch, "",
           "Loads no weights, and serves only the routes that render, derender and tokenize."},
      }};
}

FlagSection several_models_flags() {
  return {"Several models",
          {
              {"--models", kText, "",
               "In place of MODEL, a YAML map from each served name to its `model`, its flags and `pinned`. "
               "Models load on first use."},
              {"--models-memory-bytes", kSize, "",
               "What those models may take together, on each device. The least recently used is unloaded to "
               "stay within it. Unset, 0.9 of what is free at start-up.",
               kBytes},
          }};
}

FlagSection network_flags() {
  return {
      "Network and access",
      {
          {"--host", kText, "127.0.0.1", "The address to listen on."},
          {"--port", kInteger, "8000", "The port; 0 takes a free one.", "0 65535"},
          {"--uds", kText, "", "A Unix socket, in place of the host and port."},
          {"--root-path", kText, "", "The prefix under which a proxy shows the server."},
          {"--api-key", kList, "",
           "Keys, one of which a request must bring as a Bearer token or as x-api-key. SIGHUP reads them "
           "from --config again."},
          {"--prefix-cache-per-api-key", kSwitch, "",
           "Each key has its own prefix cache, so none can time another's prompts."},
          {"--metrics-need-api-key", kSwitch, "", "/metrics and /load need a key too."},
          {"--enable-control-routes --enable-sleep-mode", kSwitch, "",
           "Serves /pause, /resume, /sleep, /wake_up and /reset_prefix_cache."},
          {"--disable-fastapi-docs", kSwitch, "", "Turns off /docs, /redoc and /openapi.json."},
          {"--allowed-origins", kList, "", "Origins whose web pages may use the server, or *."},
          {"--allowed-methods", kList, "*", "The methods that those pages may use."},
          {"--allowed-headers", kList, "*", "The headers that they may send."},
          {"--allow-credentials", kSwitch, "", "They may send cookies."},
          {"--ssl-certfile", kText, "", "Serves HTTPS with this certificate chain. SIGHUP reads it again."},
          {"--ssl-keyfile", kText, "", "Its private key."},
          {"--ssl-ca-certs", kText, "", "The authorities that clients' certificates are checked against."},
          {"--ssl-cert-reqs", kInteger, "0", "Client certificates: 0 none, 1 optional, 2 required.", "0 2"},
          {"--ssl-ciphers", kText, "", "OpenSSL's cipher list for TLS 1.2."},
          {"--max-body-bytes", kSize, "64M", "The largest request body.", "1 4000000000"},
          {"--max-connections", kSize, "4096", "Further connections get 429.", "1"},
          {"--client-timeout", kNumber, "75",
           "Seconds that a client may stay idle, stall a request or leave a reply unread.", "0.5"},
          {"--shutdown-timeout", kNumber, "30",
           "Seconds that open requests get to finish after SIGTERM or SIGINT."},
      }};
}

FlagSection log_flags() {
  return {
      "Start-up and log",
      {
          {"--config", kText, "", "A YAML file of flags. The command line wins."},
          {"--dry-run", kSwitch, "",
           "Prints the resolved settings as JSON, and exits without touching the model."},
          {"--log-level", kText, "info", "The least that is logged.", "debug info warning error critical"},
          {"--log-format", kText, "text", "json writes each line as an object.", "text json"},
          {"--uvicorn-log-level", kText, "info", "warning and above turn off the line for each request.",
           "trace debug info warning error critical"},
          {"--disable-uvicorn-access-log", kSwitch, "", "Turns off that line."},
          {"--disable-access-log-for-endpoints", kText, "/health,/ping,/metrics",
           "Paths that get no such line, with commas between."},
          {"--disable-log-stats", kSwitch, "", "Turns off the periodic line on throughput and the cache."},
          {"--log-stats-interval", kNumber, "10", "Seconds between those lines.", "0.1"},
          {"--kv-cache-metrics", kSwitch, "", "Adds histograms of how long cached blocks live and lie idle."},
          {"--kv-cache-metrics-sample", kNumber, "0.01", "The share of blocks that they follow.", "0 1"},
          {"--enable-log-requests", kSwitch, "", "Logs each rendered prompt."},
          {"--enable-log-outputs", kSwitch, "", "Logs each raw output."},
          {"--max-log-len", kSize, "", "The most bytes of either that are logged."},
          {"--otlp-traces-endpoint", kText, "",
           "An OpenTelemetry collector that gets a span for each sequence."},
      }};
}

FlagSection translated_flags() {
  return {"Other spellings, and flags that vLLM has removed",
          {
              alias("--spec-method", "--speculative-config.method"),
              alias("--spec-model --speculative-model", "--speculative-config.model"),
              alias("--spec-tokens --num-speculative-tokens", "--speculative-config.num_speculative_tokens"),
              alias("--ngram-prompt-lookup-max", "--speculative-config.prompt_lookup_max"),
              alias("--ngram-prompt-lookup-min", "--speculative-config.prompt_lookup_min"),
              alias("--rope-scaling", "--hf-overrides.rope_scaling"),
              alias("--rope-theta", "--hf-overrides.rope_theta"),
              alias("--override-pooler-config", "--pooler-config"),
              switch_alias("--guided-decoding-disable-any-whitespace",
                           "--structured-outputs-config.disable_any_whitespace"),
              switch_alias("--guided-decoding-disable-additional-properties",
                           "--structured-outputs-config.disable_additional_properties"),
              {"--task", kOptionalText, "", "Sets `--runner` and `--convert`."},
          }};
}

}  // namespace

std::vector<FlagSection> supported_sections() {
  return {model_flags(),   engine_flags(), chat_flags(),      pooling_flags(),
          adapter_flags(), media_flags(),  api_flags(),       several_models_flags(),
          network_flags(), log_flags(),    translated_flags()};
}

}  // namespace sluice::cli
