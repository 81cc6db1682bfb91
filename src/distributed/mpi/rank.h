// What rank 0 and the workers do alike.
#pragma once

#include "distributed/mpi/all_reduce.h"
#include "distributed/mpi/messages.h"
#include "distributed/mpi/tensor_parallel.h"

namespace sluice::mpi {

// Joins the processes that mpirun started. The loss of one is logged, and ends this process.
std::unique_ptr<Communicator> join_world();

// This rank's shard of each graph. The runners compiled from them refer to `all_reducer`.
std::vector<Graph> shard_all(const TensorParallelConfig& config, const Communicator& communicator,
                             AllReducer& all_reducer);

// The CUDA backend on this process's GPUs. It refers to `all_reducer`.
std::unique_ptr<Backend> gpu_backend(const TensorParallelConfig& config, const Communicator& communicator,
                                     AllReducer& all_reducer);

// Throws Unsupported for a graph that the config does not point to.
size_t graph_index(const TensorParallelConfig& config, const Graph& graph);

// All that ranks must have in common, in words.
std::string identity(const TensorParallelConfig& config, const Backend& local);
// A worker's first message, after its identity. Throws std::runtime_error if that is not `own`.
Message receive_handshake(Communicator& communicator, int peer, const std::string& own);

// What each worker tells rank 0 at start-up.
struct RankReport {
  struct Shard {
    size_t weight_bytes = 0;
    double layer_fraction = 0;  // of the unsharded graph's weights, without the lm_head
    CacheLayout layout;
  };
  int threads = 0;
  size_t available_bytes = 0;  // its part of its host's memory
  std::vector<Shard> shards;   // for each graph
};

RankReport make_report(const TensorParallelConfig& config, const Backend& local,
                       const std::vector<Graph>& shards);
void put_report(const RankReport& report, Message& message);
RankReport take_report(Message& message);

// `block` is a KV block of the group `pool`, or a state slot if `pool` is kStatePool.
size_t block_bytes(const CacheLayout& layout, int pool);
void read_block(const ModelRunner& runner, int pool, int block, std::span<std::byte> out);
void write_block(ModelRunner& runner, int pool, int block, std::span<const std::byte> in);
void copy_block(ModelRunner& runner, int pool, int from, int to);

}  // namespace sluice::mpi
