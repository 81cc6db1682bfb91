#include "engine/engine.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "engine/stepper.h"

namespace sluice::engine {

class Engine::Loop {
 public:
  Loop(std::unique_ptr<Program> program, const Options& options, std::unique_ptr<Program> draft)
      : program_(std::move(program)),
        draft_(std::move(draft)),
        vocab_size_(program_->vocab_size()),
        limits_(program_->limits()),
        stepper_(*program_, options, draft_.get()),
        stats_(stepper_.stats()),
        thread_([this] { run(); }) {}

  ~Loop() {
    post([this] { stopping_ = true; });
    thread_.join();
  }

  RequestId submit(Request request) {
    const RequestId id = ++last_id_;
    auto sequence = std::make_unique<Sequence>(id, std::move(request), vocab_size_, limits_.max_context,
                                               steady_seconds());
    for (const GivenSpan& span : sequence->media.spans) {
      const bool is_scored = sequence->params.prompt_logprobs || sequence->outputs.count > 1;
      const int most = is_scored ? limits_.max_logit_rows : limits_.max_batch_tokens;
      if (span.whole && span.rows > most) {
        throw std::invalid_argument("an input of " + std::to_string(span.rows) +
                                    " positions must be computed in one step, which takes only " +
                                    std::to_string(most));
      }
    }
    post([this, sequence = std::move(sequence)]() mutable { stepper_.add(std::move(sequence)); }, 1);
    return id;
  }

  void cancel(RequestId id) {
    post([this, id] { stepper_.cancel(id); });
  }

  void resume(RequestId id) {
    post([this, id] { stepper_.resume(id); });
  }

  std::future<void> pause(PauseMode mode) {
    std::promise<void> paused;
    std::future<void> future = paused.get_future();
    post([this, mode, paused = std::move(paused)]() mutable {
      pause_mode_ = mode;
      if (mode == PauseMode::kAbort) stepper_.cancel_all();
      pause_waiters_.push_back(std::move(paused));
    });
    set_paused(true);
    return future;
  }

  void unpause() {
    post([this] { pause_mode_.reset(); });
    set_paused(false);
  }

  std::future<void> reset_prefix_cache() {
    return post([this] { stepper_.reset_prefix_cache(); });
  }

  Stats stats() const {
    const std::lock_guard lock(mutex_);
    Stats stats = stats_;
    stats.waiting += arrivals_;
    stats.paused = is_paused_;
    stats.seconds_stalled = busy_since_ ? steady_seconds() - *busy_since_ : 0;
    return stats;
  }

 private:
  using Command = std::packaged_task<void()>;

  // How soon to look again whether the disk's writer has caught up.
  static constexpr std::chrono::milliseconds kDiskRetry{5};

  template <typename Action>
  std::future<void> post(Action action, int arrivals = 0) {
    Command command(std::move(action));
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

  void run() {
    bool is_busy = false;
    while (!stopping_) {
      const bool is_saving = stepper_.save_to_disk();
      for (Command& command : take_commands(is_busy, is_saving)) command();
      if (stopping_) stepper_.cancel_all();
      publish();
      is_busy = (!pause_mode_ || pause_mode_ == PauseMode::kWait) &&
                stepper_.step(!pause_mode_, [this] { publish(); });
      publish();
      if (pause_mode_ != PauseMode::kWait || stepper_.is_drained()) {
        for (std::promise<void>& waiter : std::exchange(pause_waiters_, {})) waiter.set_value();
      }
    }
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

  // Stats first, so that a client that has its reply finds it counted.
  void publish() {
    Stats stats = stepper_.stats();
    {
      const std::lock_guard lock(mutex_);
      stats_ = std::move(stats);
    }
    stepper_.notify_finished();
  }

  const std::unique_ptr<Program> program_;
  const std::unique_ptr<Program> draft_;
  const int vocab_size_;
  const Limits limits_;
  std::atomic<RequestId> last_id_ = 0;

  // The engine thread's alone.
  Stepper stepper_;
  std::optional<PauseMode> pause_mode_;
  std::vector<std::promise<void>> pause_waiters_;
  bool stopping_ = false;

  mutable std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<Command> commands_;
  int arrivals_ = 0;  // requests among the commands
  bool is_paused_ = false;
  std::optional<double> busy_since_;
  Stats stats_;

  std::thread thread_;
};

Engine::Engine(std::unique_ptr<Program> program, const Options& options, std::unique_ptr<Program> draft)
    : loop_(std::make_unique<Loop>(std::move(program), options, std::move(draft))) {}

Engine::~Engine() = default;

RequestId Engine::submit(Request request) { return loop_->submit(std::move(request)); }
void Engine::cancel(RequestId id) { loop_->cancel(id); }
void Engine::resume(RequestId id) { loop_->resume(id); }
std::future<void> Engine::pause(PauseMode mode) { return loop_->pause(mode); }
void Engine::unpause() { loop_->unpause(); }
std::future<void> Engine::reset_prefix_cache() { return loop_->reset_prefix_cache(); }
Stats Engine::stats() const { return loop_->stats(); }

}  // namespace sluice::engine
