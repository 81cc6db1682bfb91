// Chooses where models run: on this machine's CPU, on NVIDIA GPUs, on ggml's devices, or in several
// processes.
#pragma once

#include <memory>
#include <vector>

#include "distributed/mpi/tensor_parallel.h"
#include "engine/options.h"
#include "executor/backend.h"
#include "sluice/engine_args.h"

namespace sluice::models {
struct Vision;
}

namespace sluice::llm {

Precision precision_of(const EngineArgs& args);

// On the process's one pool of compute threads. That is started with `config.threads`, and ends with the last
// backend or runner that uses it.
std::unique_ptr<Backend> cpu_backend(const DeviceConfig& config, const Precision& precision);

// For pooling models, Whisper and vision encoders: the first of the CUDA backend's GPUs, or else the CPU.
std::unique_ptr<Backend> single_device_backend(const EngineArgs& args, const Precision& precision,
                                               const std::vector<const Graph*>& graphs);

// The scheduler's settings, with the backend's defaults and limits. A step holds at least `min_step_tokens`.
engine::Options engine_options(const EngineArgs& args, const Backend& backend, int max_model_len,
                               int min_step_tokens = 0);

struct ChosenBackend {
  std::unique_ptr<Backend> backend;
  engine::Options options;
  std::vector<MemoryProfile> profiles;  // for each graph
};

// For a model that generates text, and its draft model. The graphs must outlive the result. Logs its choice,
// and reads no weight. `vision` is the image encoder that will share the first GPU, if there is one.
ChosenBackend choose_backend(const EngineArgs& args, const std::vector<const Graph*>& graphs,
                             int max_model_len, int min_step_tokens, const models::Vision* vision = nullptr);

// Throws ConfigError if the settings do not suit the ranks that mpirun has started.
mpi::TensorParallelConfig tensor_parallel_config(const EngineArgs& args,
                                                 const std::vector<const Graph*>& graphs);

}  // namespace sluice::llm
