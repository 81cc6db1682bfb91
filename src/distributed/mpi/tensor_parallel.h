// Megatron-style tensor parallelism on the CPUs or GPUs of the processes that mpirun starts. Rank 0 has the
// engine and drives the worker ranks.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/devices.h"
#include "backends/cuda/parallelism.h"
#include "base/thread_pool.h"
#include "distributed/mpi/communicator.h"
#include "executor/backend.h"

namespace sluice::mpi {

// As mpirun gives them in the environment. Without it, they are 0 and 1.
int world_rank();
int world_size();
// Among the ranks on this machine.
int local_rank();
int local_size();

// Each rank gives its own.
struct TensorParallelConfig {
  std::vector<const Graph*> graphs;  // unsharded, and in the same order on all ranks
  Precision precision;
  std::shared_ptr<ThreadPool> pool;
  std::string version;                 // of sluice
  double timeout_seconds = 0;          // after which a silent rank is lost; loading may take any time
  std::vector<cuda::DeviceInfo> gpus;  // this process's; none for the CPU
  cuda::Parallelism parallelism;       // without its processes. The CPU reads only `expert_parallel`.
};

// The backend of rank 0, on CPUs. The workers are told to stop once it and its runners are gone. A lost rank
// is logged and ends the process.
//
// `profile` and `compile` take only the very objects that `config.graphs` points to, and each can be compiled
// once. For any other graph they throw Unsupported.
class TensorParallelGroup final : public Backend {
 public:
  // Joins the other ranks and waits for them. Throws std::runtime_error if there is no Open MPI, or if a rank
  // has another model, version or precision.
  explicit TensorParallelGroup(const TensorParallelConfig& config);
  TensorParallelGroup(const TensorParallelConfig& config, std::unique_ptr<Communicator> communicator);
  ~TensorParallelGroup() override;

  std::string kernels() const override;
  std::string summary() const override { return kernels(); }
  SchedulerHints hints() const override;
  // As of one machine, with as much memory as the rank that fills first allows. A KV block or a state is the
  // ranks' shards of it, one after another.
  MemoryProfile profile(const Graph& graph, const Limits& limits) const override;
  // All ranks pack their weights at once.
  std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits) const override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// As TensorParallelGroup, for a config with GPUs. Each process has some of the CUDA backend's ranks, which
// exchange their sums over NCCL, so MPI carries only commands, steps and cache blocks.
std::unique_ptr<Backend> make_gpu_group(const TensorParallelConfig& config);

// What every other rank runs. Returns when rank 0 stops. The first form joins the other ranks, and ignores
// SIGINT and SIGTERM from then on: mpirun passes them to every rank, and rank 0 needs the workers to finish
// its open requests.
void run_worker(const TensorParallelConfig& config);
void run_worker(const TensorParallelConfig& config, Communicator& communicator);

}  // namespace sluice::mpi
