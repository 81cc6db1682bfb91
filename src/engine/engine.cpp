#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "base/log.h"
#include "engine/engine_core.h"

namespace sluice::engine {

class Engine::Loop {
 public:
  Loop(std::unique_ptr<ModelRunner> runner, const Options& options, std::unique_ptr<ModelRunner> draft)
      : runner_(std::move(runner)),
        draft_(std::move(draft)),
        vocab_size_(runner_->vocab_size()),
        limits_(runner_->limits()),
        core_(*runner_, options, draft_.get(), steady_seconds, [this] { post([] {}); }) {
    stats_ = core_.stats();
    thread_ = std::thread([this] { run(); });
  }

  ~Loop() {
    post([this] { stopping_ = true; });
    thread_.join();
  }

  RequestId submit(Request request) {
    const RequestId id = ++last_id_;
    auto sequence = std::make_unique<Sequence>(id, std::move(request), vocab_size_, limits_.max_context,
                                               steady_seconds());
    for (const InputEmbeds& embeds : sequence->media.inputs_embeds) {
      const bool is_scored = sequence->params.prompt_logprobs || sequence->outputs.count > 1;
      const int most = is_scored ? limits_.max_logit_rows : limits_.max_batch_tokens;
      if (embeds.bidirectional && embeds.rows > most) {
        throw std::invalid_argument("an input of " + std::to_string(embeds.rows) +
                                    " positions must be computed in one step, which takes only " +
                                    std::to_string(most));
      }
    }
    post([this, sequence = std::move(sequence)]() mutable { core_.add(std::move(sequence)); }, 1);
    return id;
  }

  void cancel(RequestId id) {
    post([this, id] { core_.cancel(id); });
  }

  void resume(RequestId id) {
    post([this, id] { core_.resume(id); });
  }

  std::future<void> pause(PauseMode mode) {
    std::promise<void> paused;
    std::future<void> future = paused.get_future();
    post([this, mode, paused = std::move(paused)]() mutable {
      pause_mode_ = mode;
      pause_waiters_.push_back(std::move(paused));
      core_.wait_for_step();
      if (mode == PauseMode::kAbort) core_.cancel_all();
    });
    set_paused(true);
    return future;
  }

  void unpause() {
    post([this] { pause_mode_.reset(); });
    set_paused(false);
  }

  std::future<void> reset_prefix_cache(bool stored_too) {
    return post([this, stored_too] { core_.reset_prefix_cache(stored_too); });
  }

  Stats stats() const {
    const std::lock_guard lock(mutex_);
    Stats stats = stats_;
    stats.waiting += arrivals_;
    stats.paused = is_paused_;
    stats.seconds_stalled =
        std::max(busy_since_ ? steady_seconds() - *busy_since_ : 0, core_.encoder_seconds());
    return stats;
  }

 private:
  using Command = std::packaged_task<void()>;

  // How often to poll whether the disk's writer has caught up.
  static constexpr std::chrono::milliseconds kDiskRetry{5};

  template <typename Action>
  std::future<void> post(Action action, int arrivals = 0) {
    Command command([this, action = std::move(action)]() mutable {
      if (const std::optional<std::string> error = recovering(action)) throw std::runtime_error(*error);
    });
    std::future<void> done = command.get_future();
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
    arrivals_ += arrivals;
    posted_.notify_one();
    return done;
  }

  void set_paused(bool paused) {
    const std::lock_guard lock(mutex_);
    is_paused_ = paused;
  }

  // Calls `action`. If it throws, every open request fails, the engine starts afresh, and the error is
  // returned.
  template <typename Action>
  std::optional<std::string> recovering(Action&& action) {
    try {
      action();
      return std::nullopt;
    } catch (...) {
      std::string error = current_error();
      log::error("the engine failed, and drops its requests and its cache in memory: " + error);
      core_.fail_all(error);
      return error;
    }
  }

  void run() {
    bool is_busy = false;
    while (!stopping_) {
      bool is_saving = false;
      is_busy |= recovering([&] { is_saving = core_.submit_writes(); }).has_value();
      for (Command& command : take_commands(is_busy, is_saving)) command();
      publish();
      is_busy = false;
      if (!stopping_ && (!pause_mode_ || pause_mode_ == PauseMode::kWait))
        recovering([&] { is_busy = core_.step(!pause_mode_, [this] { publish(); }); });
      publish();
      if (!core_.has_unnotified() && (pause_mode_ != PauseMode::kWait || core_.is_drained())) {
        for (std::promise<void>& waiter : std::exchange(pause_waiters_, {})) waiter.set_value();
      }
    }
    recovering([this] { core_.cancel_all(); });
    core_.wait_for_masks();
    publish();
    for (std::promise<void>& waiter : pause_waiters_) waiter.set_value();
  }

  std::vector<Command> take_commands(bool is_busy, bool is_saving) {
    std::unique_lock lock(mutex_);
    if (!is_busy) {
      busy_since_.reset();
      const auto has_commands = [this] { return !commands_.empty(); };
      if (is_saving) {
        posted_.wait_for(lock, kDiskRetry, has_commands);
      } else {
        posted_.wait(lock, has_commands);
      }
    }
    busy_since_ = steady_seconds();
    stats_.waiting += std::exchange(arrivals_, 0);
    return std::exchange(commands_, {});
  }

  // Stats come first, so that they count a request by the time its client has the reply.
  void publish() {
    Stats stats = core_.stats();
    {
      const std::lock_guard lock(mutex_);
      stats_ = std::move(stats);
    }
    core_.notify_finished();
  }

  const std::unique_ptr<ModelRunner> runner_;
  const std::unique_ptr<ModelRunner> draft_;
  const int vocab_size_;
  const Limits limits_;
  std::atomic<RequestId> last_id_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<Command> commands_;
  int arrivals_ = 0;  // requests among the commands
  bool is_paused_ = false;
  std::optional<double> busy_since_;
  Stats stats_;

  // Used by the engine thread only. The core's workers post commands, so it is destroyed before the queue.
  EngineCore core_;
  std::optional<PauseMode> pause_mode_;
  std::vector<std::promise<void>> pause_waiters_;
  bool stopping_ = false;

  std::thread thread_;
};

Engine::Engine(std::unique_ptr<ModelRunner> runner, const Options& options,
               std::unique_ptr<ModelRunner> draft)
    : loop_(std::make_unique<Loop>(std::move(runner), options, std::move(draft))) {}

Engine::~Engine() = default;

RequestId Engine::submit(Request request) { return loop_->submit(std::move(request)); }
void Engine::cancel(RequestId id) { loop_->cancel(id); }
void Engine::resume(RequestId id) { loop_->resume(id); }
std::future<void> Engine::pause(PauseMode mode) { return loop_->pause(mode); }
void Engine::unpause() { loop_->unpause(); }
std::future<void> Engine::reset_prefix_cache(bool stored_too) {
  return loop_->reset_prefix_cache(stored_too);
}
Stats Engine::stats() const { return loop_->stats(); }

}  // namespace sluice::engine
