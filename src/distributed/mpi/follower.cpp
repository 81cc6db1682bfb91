// The life of a rank other than 0.
#include <array>
#include <cmath>
#include <stdexcept>

#include "distributed/mpi/share.h"

namespace sluice::mpi {
namespace {

class Follower {
 public:
  Follower(Communicator& link, const Setup& setup)
      : link_(link),
        setup_(setup),
        reduction_(link),
        shards_(shard_all(setup, link, reduction_)),
        programs_(shards_.size()) {}

  void run() {
    Message greeting;
    greeting.put_list(identity(setup_));
    put_report(make_report(setup_, shards_), greeting);
    greeting.send(link_, 0);
    for (Message message = Message::receive(link_, 0); obey(message);) message = Message::receive(link_, 0);
    link_.close();
  }

 private:
  // False for the last order.
  bool obey(Message& message) {
    const auto order = message.take<WorkerCommand>();
    if (order == WorkerCommand::kStop) return false;
    const auto graph = message.take<size_t>();
    if (order == WorkerCommand::kPing) {
      Message().send(link_, 0);
    } else if (order == WorkerCommand::kCompile) {
      compile(graph, take_limits(message));
    } else if (order == WorkerCommand::kRun) {
      step(*programs_.at(graph), ReceivedBatch(message).batch);
    } else {
      move_block(order, *programs_.at(graph), message);
    }
    return true;
  }

  // It ends when rank 0 has heard from all, so that no one's time runs out while another is still loading.
  void compile(size_t graph, const Limits& limits) {
    link_.set_timeout(INFINITY);
    programs_.at(graph) = cpu::Backend(setup_.options).compile(shards_[graph], limits);
    shards_[graph] = {};
    Message().send(link_, 0);
    Message::receive(link_, 0);
    link_.set_timeout(setup_.timeout_seconds);
  }

  void step(ModelRunner& program, const StepInput& batch) {
    try {
      link_.exchange(std::array{Send{0, std::as_bytes(program.run(batch))}}, {});
    } catch (const std::out_of_range&) {  // NOLINT(bugprone-empty-catch)
      // Every rank refuses a faulty batch before its first sum, and rank 0 reports that.
    }
  }

  void move_block(WorkerCommand order, ModelRunner& program, Message& message) {
    const auto [pool, block, other] = message.take<std::array<int, 3>>();
    if (order == WorkerCommand::kCopy) return copy_block(program, pool, block, other);
    block_.resize(block_bytes(program.cache_layout(), pool));
    if (order == WorkerCommand::kRead) {
      read_block(program, pool, block, block_);
      link_.exchange(std::array{Send{0, block_}}, {});
    } else {
      link_.exchange({}, std::array{Receive{0, block_}});
      write_block(program, pool, block, block_);
    }
  }

  Communicator& link_;
  const Setup& setup_;
  Reduction reduction_;
  std::vector<Graph> shards_;
  std::vector<std::unique_ptr<ModelRunner>> programs_;
  std::vector<std::byte> block_;
};

}  // namespace

void follow(Communicator& link, const Setup& setup) { Follower(link, setup).run(); }

}  // namespace sluice::mpi
