// A model that is sharded over ranks, as rank 0's engine sees it.
#pragma once

#include <memory>
#include <vector>

#include "distributed/mpi/worker_channel.h"
#include "executor/host_model_runner.h"

namespace sluice::mpi {

struct ShardedModel {
  size_t graph = 0;                    // its number in commands
  std::unique_ptr<ModelRunner> local;  // rank 0's shard
  int vocab_size = 0;
  CacheLayout layout;
  std::vector<CacheLayout> rank_layouts;
  Limits limits;
};

// It passes each call on to every rank's shard, and gathers the logits on rank 0.
std::unique_ptr<ModelRunner> make_sharded_runner(ShardedModel model, std::shared_ptr<WorkerChannel> channel,
                                                 std::shared_ptr<ThreadPool> pool);

// The same for GPUs, where rank 0's own runner gets all the logits, and samples them.
std::unique_ptr<ModelRunner> make_gpu_runner(ShardedModel model, std::shared_ptr<WorkerChannel> channel);

}  // namespace sluice::mpi
