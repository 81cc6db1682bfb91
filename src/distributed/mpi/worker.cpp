// The command loop of a rank other than 0.
#include <array>
#include <cmath>
#include <stdexcept>
#include <utility>

#include <csignal>
#include "backends/backends.h"
#include "base/log.h"
#include "distributed/mpi/rank.h"

namespace sluice::mpi {
namespace {

class Worker {
 public:
  Worker(Communicator& communicator, const TensorParallelConfig& config)
      : communicator_(communicator),
        config_(config),
        all_reducer_(communicator),
        local_(has_gpus() ? gpu_backend(config, communicator, all_reducer_)
                          : make_cpu_backend(config.precision, config.pool)),
        shards_(has_gpus() ? std::vector<Graph>() : shard_all(config, communicator, all_reducer_)),
        runners_(config.graphs.size()) {}

  void run() {
    Message handshake;
    handshake.put_list(identity(config_, *local_));
    if (!has_gpus()) put_report(make_report(config_, *local_, shards_), handshake);
    handshake.send(communicator_, 0);
    for (Message message = Message::receive(communicator_, 0); handle(message);)
      message = Message::receive(communicator_, 0);
    communicator_.close();
  }

 private:
  bool has_gpus() const { return !config_.gpus.empty(); }

  // False for the last command.
  bool handle(Message& message) {
    const auto command = message.take<WorkerCommand>();
    if (command == WorkerCommand::kStop) return false;
    const auto graph = message.take<size_t>();
    if (command == WorkerCommand::kPing) {
      Message().send(communicator_, 0);
    } else if (command == WorkerCommand::kProfile) {
      Message reply;
      put_profile(local_->profile(*config_.graphs.at(graph), take_limits(message)), reply);
      reply.send(communicator_, 0);
    } else if (command == WorkerCommand::kCompile) {
      compile(graph, take_limits(message));
    } else if (command == WorkerCommand::kForward) {
      step(*runners_.at(graph), take_step_input(message));
    } else {
      move_block(command, *runners_.at(graph), message);
    }
    return true;
  }

  // It ends with a barrier, so that no rank times out while another is still loading.
  void compile(size_t graph, const Limits& limits) {
    communicator_.set_timeout(INFINITY);
    // The CUDA backend makes its own shards.
    runners_.at(graph) = has_gpus() ? local_->compile(*config_.graphs.at(graph), limits)
                                    : local_->compile(std::exchange(shards_[graph], {}), limits);
    Message().send(communicator_, 0);
    Message::receive(communicator_, 0);
    communicator_.set_timeout(config_.timeout_seconds);
  }

  void step(ModelRunner& runner, StepInput batch) {
    if (has_gpus()) return step_on_gpus(runner, std::move(batch));
    try {
      communicator_.exchange(std::array{Send{0, std::as_bytes(runner.run(std::move(batch)))}}, {});
    } catch (const std::out_of_range&) {  // NOLINT(bugprone-empty-catch)
      // Every rank refuses a faulty batch before its first all-reduce, and rank 0 reports that.
    }
  }

  // The processes refuse a step together, and any later failure ends this one.
  static void step_on_gpus(ModelRunner& runner, StepInput batch) {
    try {
      runner.forward(std::move(batch));
    } catch (const std::exception& error) {
      log::warning(std::string("a step was refused: ") + error.what());
    }
  }

  void move_block(WorkerCommand command, ModelRunner& runner, Message& message) {
    const auto [pool, block, other] = message.take<std::array<int, 3>>();
    if (command == WorkerCommand::kCopy) return copy_block(runner, pool, block, other);
    block_.resize(block_bytes(runner.cache_layout(), pool));
    if (command == WorkerCommand::kRead) {
      read_block(runner, pool, block, block_);
      communicator_.exchange(std::array{Send{0, block_}}, {});
    } else {
      communicator_.exchange({}, std::array{Receive{0, block_}});
      write_block(runner, pool, block, block_);
    }
  }

  Communicator& communicator_;
  const TensorParallelConfig& config_;
  AllReducer all_reducer_;
  std::unique_ptr<Backend> local_;
  std::vector<Graph> shards_;
  std::vector<std::unique_ptr<ModelRunner>> runners_;
  std::vector<std::byte> block_;
};

}  // namespace

void run_worker(const TensorParallelConfig& config, Communicator& communicator) {
  Worker(communicator, config).run();
}

void run_worker(const TensorParallelConfig& config) {
  const std::unique_ptr<Communicator> communicator = join_world();
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_IGN);
  run_worker(config, *communicator);
}

}  // namespace sluice::mpi
