// The table of flags, second part: devices, parallel sizes and replicas.
#include "cli/serve_flags.h"

namespace sluice::cli {
namespace {

// The formatter would break lines inside a flag, where a search could not find it.
// clang-format off
const std::vector<FlagGroup> kIgnoredFlags = {
    {"They arrange vLLM's processes. docs/scaling.md has sluice's ways to scale.",
     "--decode-context-parallel-size -dcp=,--prefill-context-parallel-size -pcp=,--api-server-count -asc=,"
     "--distributed-executor-backend=,--master-addr=,--master-port=,--nnodes -n=,--node-rank -r=,"
     "--dcp-kv-cache-interleave-size=,--cp-kv-cache-interleave-size=,--dcp-comm-backend=,"
     "--dcp-q-replicate,--data-parallel-start-rank -dpr=,"
     "--data-parallel-address -dpa=,--data-parallel-rpc-port -dpp=,"
     "--data-parallel-backend -dpb=,--data-parallel-hybrid-lb -dph,--data-parallel-external-lb -dpe,"
     "--data-parallel-multi-port-external-lb -dpm,--data-parallel-coordinator-startup-timeout-seconds=,"
     "--data-parallel-supervisor-port=,--dp-supervisor-probe-interval-s=,--dp-supervisor-probe-timeout-s=,"
     "--dp-supervisor-probe-failure-threshold=,--dp-sync-interval=,"
     "--cpu-distributed-timeout-seconds=,--all2all-backend=,--enable-dbo,"
     "--dbo-decode-token-threshold=,--dbo-prefill-token-threshold=,--dbo-schedule=,--ubatch-size=,"
     "--disable-nccl-for-dp-synchronization,--enable-eplb,--eplb-config=,--expert-placement-strategy=,"
     "--enable-hc-sp,--enable-batch-sharded-sampling,"
     "--enable-ep-weight-filter,--enable-shm-tensor-arena,--enable-fault-tolerance,"
     "--fault-tolerance-config=,--max-parallel-loading-workers=,--ray-workers-use-nsight,"
     "--disable-custom-all-reduce,--pp-microbatch-min-tokens=,--disable-frontend-multiprocessing,"
     "--headless-client-handshake-address=,--renderer-num-workers=,"
     "--all2all-timeout-seconds=,--watchdog-config="},
    {"They tune PyTorch and vLLM's kernels, which sluice does not use.",
     "--enforce-eager,--cudagraph-capture-sizes*,--max-cudagraph-capture-size=,"
     "--compilation-config -cc=,--optimization-level -o=,--performance-mode=,--attention-backend=,"
     "--attention-config -ac=,--override-attention-dtype=,--disable-cascade-attn,--kernel-config=,"
     "--ir-op-priority=,--enable-flashinfer-autotune,--monokernel,--moe-backend=,--linear-backend=,"
     "--sparse-indexer-topk-backend=,--gdn-prefill-backend=,--kda-prefill-backend=,--kda-decode-backend=,"
     "--mamba-backend=,--mamba-ssu-algorithm=,--mamba-prefill-backend=,--use-replayssm,"
     "--replayssm-buffer-len=,--use-fp64-gumbel,--enable-cumem-allocator,--enable-nccl-comm-suspend,"
     "--sleep-mode-backend=,--sleep-mode-offload-cudagraph,--sleep-preserve-parameter-names*,"
     "--checkpoint-prepare-on-startup,--swap-space=,--cpu-offload-params*,"
     "--offload-backend=,--offload-group-size=,--offload-num-in-group=,--offload-prefetch-step=,"
     "--offload-params*,--additional-config=,--enable-flash-late-interaction,--jit-monitor-mode=,"
     "--jit-monitor-verbose,--profiler-config=,--enable-layerwise-nvtx-tracing,--cudagraph-metrics"},
};
// clang-format on

FlagSection device_flags() {
  using enum FlagType;
  return {
      "Devices and replicas",
      {{"--device", kText, "auto",
        "auto, cpu, a driver such as cuda or vulkan, or names from `sluice devices` with commas between. "
        "auto takes a GPU if there is one."},
       {"--device-ids", kText, "", "The GPUs to use, by their numbers from 0, with commas between."},
       {"--tensor-parallel-size -tp", kInteger, "1",
        "The number of GPUs that share each layer; with fewer present, those are used. Under mpirun, "
        "those of all processes, or without GPUs the number of processes.",
        "1 1024"},
       {"--pipeline-parallel-size -pp", kInteger, "1",
        "The number of stages, each with some of the layers and that many GPUs.", "1 1024"},
       {"--enable-expert-parallel -ep", kSwitch, "off",
        "Each tensor-parallel rank has whole experts, and not a slice of each."},
       {"--cpu-offload-gb", kNumber, "",
        "GiB of each GPU's experts that run on the CPU. By default, as many as make the model fit.",
        "0 1048576"},
       {"--distributed-timeout-seconds", kNumber, "60",
        "Under mpirun, a rank that is silent for this long ends the server.", "1"},
       {"--cpu-bind", kText, "auto",
        "The CPUs to pin a compute thread to each of, such as 0-15,32, with a bar between ranks. auto pins "
        "threads that fill the cores, and nobind pins none."},
       {"--numa-bind", kSwitch, "",
        "Keeps each compute thread and its weights on one NUMA node. Unset, it is on where the threads take "
        "at least half of the cores."},
       {"--numa-bind-nodes", kList, "", "The NUMA node of each rank's compute threads and weights."},
       {"--numa-bind-cpus", kList, "", "The CPUs of each rank's compute threads, such as 0-15 16-31."},
       {"--data-parallel-size -dp", kInteger, "1",
        "The number of engines, each with a copy of the model, on GPUs or a share of the cores of its own.",
        "1 1024"},
       {"--data-parallel-size-local -dpl", kInteger, "",
        "Takes the place of --data-parallel-size, on one of several hosts behind a router.", "1 1024"},
       {"--data-parallel-rank -dpn", kInteger, "",
        "With any value, this server is one engine of a deployment behind a router.", "0"},
       {"--enable-elastic-ep", kSwitch, "", "Lets POST /scale_elastic_ep change the number of engines."},
       {"--elastic-ep-max-dp-size", kInteger, "",
        "The most that it may ask for. Cores and memory are divided by this once, so that no engine is "
        "reloaded.",
        "1 1024"},
       {"--kv-transfer-config", kJson, "",
        "Moves KV blocks from prefill to decode servers (NixlConnector), or shares them through Valkey "
        "(ValkeyConnector)."},
       {"--kv-side-channel-host", kText, "localhost",
        "The address at which decode servers fetch this server's KV blocks."},
       {"--kv-side-channel-port", kInteger, "5600", "Its port.", "1 65535"},
       {"--kv-events-config", kJson, "",
        "With enable_kv_cache_events, publishes what the cache holds over ZeroMQ, for routers."}}};
}

}  // namespace

std::vector<FlagSection> device_sections() {
  return {device_flags(), grouped_section("Device flags that are noted at start-up, with no effect",
                                          FlagSupport::kIgnored, kIgnoredFlags)};
}

}  // namespace sluice::cli
