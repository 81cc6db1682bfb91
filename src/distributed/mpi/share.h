// What every rank does with its share of the models, whether it leads or follows.
#pragma once

#include "distributed/mpi/orders.h"
#include "distributed/mpi/reduction.h"
#include "distributed/mpi/team.h"

namespace sluice::mpi {

// The programs compiled from them refer to `reduction`.
std::vector<Graph> shard_all(const Setup& setup, const Communicator& link, Reduction& reduction);

// All that ranks must have in common, in words.
std::string identity(const Setup& setup);

RankReport make_report(const Setup& setup, const std::vector<Graph>& shards);
void put_report(const RankReport& report, Message& message);
RankReport take_report(Message& message);

// A block is a page of the group `pool`, or a state slot if that is kStatePool.
size_t block_bytes(const CacheLayout& layout, int pool);
void read_block(const ModelRunner& program, int pool, int block, std::span<std::byte> out);
void write_block(ModelRunner& program, int pool, int block, std::span<const std::byte> in);
void copy_block(ModelRunner& program, int pool, int from, int to);

}  // namespace sluice::mpi
