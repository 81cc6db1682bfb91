// The table of flags, last part: those of vLLM that are noted or refused.
#include <algorithm>

#include "cli/serve_flags.h"

namespace sluice::cli {
namespace {

constexpr std::string_view kRemoved = "vLLM has removed them.";

// The formatter would break lines inside a flag, where a search could not find it.
// clang-format off

// Flags that work here, and that today's vLLM does not have.
constexpr std::string_view kOwnFlags =
    "--allow-long-max-model-len --any-model-name --client-timeout --close-runaway-reasoning "
    "--constrain-tool-calls --device --dry-run --enable-control-routes --enable-lora-routes "
    "--escape-control-tokens --kv-cache-dir --kv-cache-dir-max-bytes --log-stats-interval "
    "--mamba-cache-mode --max-audio-seconds --max-body-bytes --max-connections --max-tool-calls "
    "--metrics-need-api-key --ngram-prompt-lookup-max --ngram-prompt-lookup-min --num-speculative-tokens "
    "--prefix-cache-per-api-key --record --replay --response-store --response-store-max-age "
    "--response-store-max-bytes --rope-scaling --rope-theta --speculation --speculative-model "
    "--threads --tool-timeout "
    "--cpu-bind --weight-cache-dir --weight-cache-dir-max-bytes "
    "--render-only --log-format --models --models-memory-bytes "
    "--task --override-pooler-config --guided-decoding-disable-any-whitespace "
    "--guided-decoding-disable-additional-properties";

const std::vector<FlagGroup> kIgnoredFlags = {
    {"The scheduler and the cache size their own pieces, and results do not depend on them.",
     "--block-size=,--prefix-caching-hash-algo=,--prefix-cache-retention-interval=,--prefix-match-unit=,"
     "--enable-chunked-prefill,--max-num-partial-prefills=,--max-long-partial-prefills=,"
     "--long-prefill-token-threshold=,--long-prefill-token-threshold-adaptive,"
     "--async-scheduling-depth=,--max-num-scheduled-tokens=,--enable-prefill-hold,"
     "--prefill-hold-max-wait=,--prefill-hold-ttft-weight=,"
     "--max-num-inflight-kv-loads=,--max-async-kv-loads-per-step=,"
     "--scheduler-reserve-full-isl,--watermark=,--prefill-schedule-interval=,"
     "--cache-aware-admission-window=,--cache-aware-admission-threshold=,"
     "--disable-hybrid-kv-cache-manager,--enable-extensible-kv-cache,--calculate-kv-scales,"
     "--kv-sharing-fast-prefill,--swa-bounded-replay,--mamba-cache-dtype=,--mamba-ssm-cache-dtype=,"
     "--mamba-block-size=,--mamba-cache-mode=,--enable-mamba-shared-prefix-checkpoint,"
     "--enable-mamba-cache-stochastic-rounding,--mamba-cache-philox-rounds="},
    {"The queue is limited by its count of sequences: see --max-num-queued-reqs.",
     "--max-num-queued-tokens="},
    {"The cache can be kept on disk with --kv-cache-dir.",
     "--kv-offloading-size=,--kv-offloading-backend="},
    {"sluice has its own loader, and never runs a model's code.",
     "--trust-remote-code,--code-revision=,--model-impl=,--config-format=,"
     "--safetensors-load-strategy=,--safetensors-prefetch-num-threads=,--safetensors-prefetch-block-size=,"
     "--shuffle-safetensors-files,--model-loader-extra-config=,--ignore-patterns*,--use-tqdm-on-load,"
     "--pt-load-map-location=,--allow-deprecated-quantization,--model-share-config=,"
     "--release-weight-page-cache"},
    {"What they turn on is always on.",
     "--enable-auto-tool-choice,--enable-server-load-tracking,"
     "--enable-tokenizer-info-endpoint,--enable-scale-out,--enable-offline-docs,--disable-log-requests,"
     "--interleave-mm-strings"},
    {"The tokenizer is always loaded, so replies have text, and the routes for text stay open.",
     "--skip-tokenizer-init,--tokens-only"},
    {"Replies have no system_fingerprint.",
     "--fingerprint-mode=,--fingerprint-value="},
    {"sluice decodes images its own way, and reads no video.",
     "--media-io-kwargs="},
    {"sluice has its own image encoder, and puts a placeholder where a chat has sound or video.",
     "--enable-mm-embeds,"
     "--mm-processor-cache-type=,--mm-encoder-fp8-scale-save-every-wrap,"
     "--mm-shm-cache-max-object-size-mb=,--mm-shm-cache-buffer-name=,--mm-hasher-algorithm=,"
     "--mm-encoder-tp-mode=,--mm-encoder-attn-backend=,--mm-encoder-attn-dtype=,"
     "--mm-encoder-fp8-scale-path=,--mm-encoder-fp8-scale-save-path=,--mm-encoder-fp8-scale-save-margin=,"
     "--mm-tensor-ipc=,--mm-processor-device=,--mm-ipc-gpu-memory-gb=,--mm-device-do-normalize,"
     "--mm-tensor-refs-config=,--trust-request-mm-kwargs,--skip-mm-profiling,"
     "--video-pruning-rate=,--video-pruning-method=,--disable-chunked-mm-input,--encoder-cache-size="},
    {"Each LoRA adapter takes the room that it needs, and any number share a step.",
     "--max-loras=,--max-lora-rank=,--lora-dtype=,--max-cpu-loras=,--fully-sharded-loras,"
     "--max-expert-lora-rank=,--lora-split-k-reduction=,--specialize-active-lora,"
     "--enable-mixed-moe-lora-format,--enable-moe-shared-loras,--max-lora-cls-labels="},
    {"An adapter's tensors for an encoder are left out with a warning; those for embeddings are refused.",
     "--enable-tower-connector-lora,--enable-lora-embedding-modules"},
    {"sluice has its own log, metrics and traces.",
     "--log-config-file=,--logging-config=,--log-error-stack,--enable-log-deltas,"
     "--aggregate-engine-logging,--enable-logging-iteration-details,--show-hidden-metrics-for-version=,"
     "--collect-detailed-traces*,"
     "--enable-mfu-metrics,--per-request-spec-decode-metrics?,"
     "--custom-histogram-buckets=,--ec-events-config=,--fail-on-environ-validation"},
    {"sluice has its own limits on requests, and refuses the request fields that these allow.",
     "--h11-max-incomplete-event-size=,--h11-max-header-count=,--max-tokenize-tokens=,"
     "--logits-processor-pattern=,--enable-prompt-embeds"},
    {"sluice has no Cohere chat route, and no endpoint plug-ins.",
     "--cohere-is-reasoning-model,--cohere-format=,--endpoint-plugin-stop-timeout="},
    {kRemoved,
     "--guided-decoding-backend?,--guided-decoding-disable-fallback,"
     "--enable-reasoning,--use-v2-block-manager,--num-lookahead-slots?,--num-scheduler-steps?,"
     "--multi-step-stream-outputs?,--scheduler-delay-factor?,--preemption-mode?,--max-seq-len-to-capture?,"
     "--max-context-len-to-capture?,--cuda-graph-sizes*,--disable-async-output-proc,--worker-use-ray,"
     "--engine-use-ray,--tokenizer-pool-size?,--tokenizer-pool-type?,--tokenizer-pool-extra-config?,"
     "--quantization-param-path?,--override-neuron-config?,"
     "--disable-mm-preprocessor-cache,--enable-multimodal-encoder-data-parallel,--lora-extra-vocab-size?,"
     "--long-lora-scaling-factors?,--enable-lora-bias,--enable-prompt-adapter,--max-prompt-adapters?,"
     "--max-prompt-adapter-token?,--prompt-adapters*,--qlora-adapter-name-or-path?,"
     "--speculative-model-quantization?,--speculative-draft-tensor-parallel-size -spec-draft-tp?,"
     "--speculative-max-model-len?,--speculative-disable-by-batch-size?,--speculative-disable-mqa-scorer,"
     "--spec-decoding-acceptance-method?,--typical-acceptance-sampler-posterior-threshold?,"
     "--typical-acceptance-sampler-posterior-alpha?,--disable-logprobs-during-spec-decoding?,"
     "--num-redundant-experts?,--eplb-window-size?,--eplb-step-interval?,--eplb-log-balancedness,"
     "--expand-tools-even-if-tool-choice-none,--image-input-type?,--image-token-id?,--image-input-shape?,"
     "--image-feature-size?,--max-paddings?"},
};

const std::vector<FlagGroup> kRefused = {
    {"Merge the adapter into the model, and serve the result.",
     "--default-mm-loras="},
    {"sluice runs no Python: remove it, or do its work in a proxy or the client.",
     "--middleware=,--io-processor-plugin=,"
     "--logits-processors*,--scheduler-cls=,--worker-cls=auto,--worker-extension-cls=,"
     "--model-class-overrides="},
    {"Serve diffusion models, and image encoders on their own, with another server.",
     "--mm-encoder-only,--diffusion-config -dc="},
    {"Run whole replicas behind a router, over HTTP.",
     "--headless,--ec-transfer-config=,--ec-manager-config=,"
     "--weight-transfer-config=,--grpc,--grpc-port="},
    {"Give MODEL as safetensors or GGUF, and change its settings with --hf-overrides or --quantization.",
     "--hf-config-path=,"
     "--quantization-config=,--disable-sliding-window,--engram-config=,--kv-cache-dtype-skip-layers*"},
    {"Remove it: replies cannot be given in that form.",
     "--response-role=assistant,--enable-return-routed-experts,"
     "--enable-trace-replay,--aux-output-config=,--watermark-config=,"
     "--masked-token-ids*"},
    {"Remove it, and restart the server when the certificate changes.",
     "--enable-ssl-refresh"},
};
// clang-format on

}  // namespace

bool is_vllm_flag(std::string_view spelling) {
  const auto group = std::ranges::find(kIgnoredFlags, kRemoved, &FlagGroup::reason);
  const Command removed{.sections = {grouped_section("", FlagSupport::kIgnored, {*group})}};
  return find_flag(removed, spelling) == nullptr && std::ranges::count(words(kOwnFlags), spelling) == 0;
}

std::vector<FlagSection> serve_sections() {
  std::vector<FlagSection> sections = supported_sections();
  for (FlagSection& section : device_sections()) sections.push_back(std::move(section));
  sections.push_back(
      grouped_section("Noted at start-up, with no effect", FlagSupport::kIgnored, kIgnoredFlags));
  sections.push_back(grouped_section("Refused at start-up", FlagSupport::kRefused, kRefused));
  return sections;
}

}  // namespace sluice::cli
