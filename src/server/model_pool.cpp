#include "server/model_pool.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/available_memory.h"
#include "base/log.h"

namespace sluice::server {
namespace {

// A load that fails may have unloaded others first, so clients that retry must not repeat it without end.
constexpr std::chrono::seconds kRetryAfterFailure{5};
constexpr std::chrono::milliseconds kAbortAgain{50};
// A pause, and the start of a sleep, notify nobody.
constexpr std::chrono::seconds kLookAgain{1};
constexpr const char* kShuttingDown = "the server is shutting down";

int context_of(const llm::ModelPlan& plan, size_t cache_bytes) {
  return plan.context_with ? plan.context_with(cache_bytes) : plan.max_model_len;
}

}  // namespace

ModelPool::ModelPool(const std::vector<std::unique_ptr<Serving>>& models)
    : loaders_(static_cast<int>(models.size())) {
  for (const std::unique_ptr<Serving>& model : models) slots_.push_back({*model, slots_.size()});
}

ModelPool::~ModelPool() {
  stop();
  loaders_.stop();
  // An engine may hold a lease for as long as it has a cancelled request.
  for (Slot& slot : slots_) {
    if (slot.state == State::kLoaded) slot.model.unload();
  }
}

void ModelPool::open_alone() {
  Slot& slot = slots_.front();
  slot.model.load({});
  const Lock lock(mutex_);
  slot.state = State::kLoaded;
  ++slot.loads;
}

void ModelPool::open_shared(std::optional<size_t> budget_bytes) {
  budget_.emplace(budget_bytes);
  std::vector<std::pair<Slot*, llm::ModelPlan>> plans;
  for (Slot& slot : slots_) {
    try {
      plans.emplace_back(&slot, slot.model.reloader().plan(false));
      budget_->add(slot.index, plans.back().second, slot.model.is_pinned());
    } catch (const std::exception& error) {
      note_failure(slot, error);
    }
  }
  budget_->size_caches();
  log::info("the models' memory budget: " + budget_->summary());
  for (const auto& [slot, plan] : plans) {
    slot->model.describe(plan, context_of(plan, budget_->cache_bytes(slot->index)));
    log::info(fmt::format("{}: at most {}, with a KV cache of {}{}", slot->model.name(),
                          bytes_text(budget_->peak_bytes(slot->index)),
                          bytes_text(budget_->cache_bytes(slot->index)),
                          slot->model.is_pinned() ? ", pinned" : ""));
    if (const std::string shortage = budget_->shortage(slot->index); !shortage.empty())
      note_failure(*slot, Unavailable(shortage));
  }
  Lock lock(mutex_);
  for (Slot& slot : slots_) {
    if (!slot.model.is_pinned() || !slot.failure.empty()) continue;
    start_load(slot);
    changed_.wait(lock, [&] { return slot.state != State::kLoading; });
  }
}

bool ModelPool::stop() {
  Lock lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
  const auto is_loading = [](const Slot& slot) { return slot.state == State::kLoading; };
  // One that only waits for room ends at once.
  return changed_.wait_for(lock, std::chrono::seconds(1),
                           [&] { return std::ranges::none_of(slots_, is_loading); });
}

ModelPool::Slot& ModelPool::slot_of(const Serving& model) {
  return *std::ranges::find(slots_, &model, [](const Slot& slot) { return &slot.model; });
}

// Under the lock, which must be released before the result is.
Lease ModelPool::lease(Slot& slot, bool is_use) {
  ++slot.leases;
  return {&slot, [this, is_use](Slot* leased) {
            const Lock lock(mutex_);
            if (is_use) leased->last_used = Clock::now();
            if (--leased->leases == 0) changed_.notify_all();
          }};
}

Lease ModelPool::acquire(const Serving& model, Waiter waiter) {
  Slot& slot = slot_of(model);
  Lock lock(mutex_);
  if (slot.takes_requests()) return lease(slot, true);
  if (is_stopping_) throw Unavailable(kShuttingDown);
  if (model.refusing)
    throw Unavailable(slot.sleep_level > 0 ? "the model is asleep; POST /wake_up" : "the server is paused");
  const bool has_just_failed = !slot.failure.empty() && Clock::now() - slot.failed_at < kRetryAfterFailure;
  if (slot.state == State::kUnloaded && slot.sleep_level == 0 && has_just_failed)
    throw Unavailable(slot.failure);
  std::erase_if(slot.waiters, [](const Waiter& other) { return other.client.expired(); });
  slot.waiters.push_back(std::move(waiter));
  if (slot.state == State::kUnloaded && slot.sleep_level == 0) start_load(slot);
  return nullptr;
}

Lease ModelPool::lease_if_loaded(const Serving& model) {
  Slot& slot = slot_of(model);
  const Lock lock(mutex_);
  return slot.state == State::kLoaded ? lease(slot, false) : nullptr;
}

std::vector<Residency> ModelPool::residencies() const {
  std::vector<Residency> all;
  all.reserve(slots_.size());
  const Lock lock(mutex_);
  for (const Slot& slot : slots_) all.push_back(residency_of(slot));
  return all;
}

Residency ModelPool::residency(const Serving& model) const {
  const Slot& slot = *std::ranges::find(slots_, &model, [](const Slot& each) { return &each.model; });
  const Lock lock(mutex_);
  return residency_of(slot);
}

Residency ModelPool::residency_of(const Slot& slot) const {
  const bool is_asleep = slot.sleep_level > 0 && slot.state == State::kUnloaded;
  return {.status = slot.state == State::kLoaded    ? "loaded"
                    : slot.state == State::kLoading ? "loading"
                    : is_asleep                     ? "sleeping"
                    : slot.failure.empty()          ? "unloaded"
                                                    : "failed",
          .sleep_level = is_asleep ? slot.sleep_level : 0,
          .waiting = static_cast<int>(
              std::ranges::count_if(slot.waiters, [](const Waiter& each) { return !each.client.expired(); })),
          .loads = slot.loads,
          .failures = slot.failures,
          .budget_bytes = slot.is_reserved ? budget_->peak_bytes(slot.index) : 0};
}

// Gives the slot's waiters what its state now allows. It may release the lock for a while.
void ModelPool::settle(Slot& slot, Lock& lock) {
  changed_.notify_all();
  std::erase_if(slot.waiters, [](const Waiter& waiter) { return waiter.client.expired(); });
  if (slot.waiters.empty()) return;
  if (slot.state == State::kUnloaded && slot.sleep_level == 0) return start_load(slot);
  if (!slot.takes_requests()) return;
  // They have their lease before anything can unload the model again, so every load serves someone.
  Lease shared = lease(slot, true);
  std::vector<Waiter> waiters = std::exchange(slot.waiters, {});
  lock.unlock();
  for (const Waiter& waiter : waiters) waiter.ready(shared, {});
  waiters.clear();
  shared.reset();
  lock.lock();
}

void ModelPool::refuse_waiters(Slot& slot, const std::string& failure, Lock& lock) {
  const std::vector<Waiter> waiters = std::exchange(slot.waiters, {});
  lock.unlock();
  for (const Waiter& waiter : waiters) waiter.ready(nullptr, failure);
  lock.lock();
}

void ModelPool::start_load(Slot& slot) {
  if (is_stopping_) return;
  slot.state = State::kLoading;
  loaders_.post([this, &slot] { load(slot); });
}

// Other messages may hold a path or an address.
void ModelPool::note_failure(Slot& slot, const std::exception& error) {
  const bool is_for_clients = dynamic_cast<const Unavailable*>(&error) != nullptr ||
                              dynamic_cast<const RequestError*>(&error) != nullptr;
  const std::string what = fmt::format("the model {} cannot be loaded: ", slot.model.name());
  log::error(what + error.what());
  const Lock lock(mutex_);
  slot.failure = what + (is_for_clients ? error.what() : "the server's log has the cause");
  slot.failed_at = Clock::now();
  ++slot.failures;
}

// All that can be done before another model has to make room.
void ModelPool::prepare(Slot& slot) {
  Lock lock(mutex_);
  if (!budget_->knows(slot.index)) {
    lock.unlock();
    const llm::ModelPlan plan = slot.model.reloader().plan(true);
    lock.lock();
    budget_->add(slot.index, plan, slot.model.is_pinned());
    budget_->size_caches();
    slot.model.describe(plan, context_of(plan, budget_->cache_bytes(slot.index)));
  }
  if (const std::string shortage = budget_->shortage(slot.index); !shortage.empty())
    throw Unavailable(shortage);
  lock.unlock();
  slot.model.reloader().download();
}

void ModelPool::load(Slot& slot) {
  const Clock::time_point start = Clock::now();
  try {
    if (budget_) prepare(slot);
    Lock lock(mutex_);
    llm::ReloadOptions options{.same_weights = slot.sleep_level == 1};
    if (budget_) {
      make_room(slot, lock);
      if (const size_t bytes = budget_->cache_bytes(slot.index); bytes > 0) options.cache_bytes = bytes;
    }
    lock.unlock();
    log::info("loading " + slot.model.name());
    slot.model.load(options);
  } catch (const std::exception& error) {
    llm::release_freed_memory();
    note_failure(slot, error);
    Lock lock(mutex_);
    slot.state = State::kUnloaded;
    slot.is_reserved = false;
    changed_.notify_all();
    if (slot.sleep_level == 0) refuse_waiters(slot, std::string(slot.failure), lock);
    return;
  }
  log::info(fmt::format("loaded {} in {:.2f} s", slot.model.name(), llm::seconds(Clock::now() - start)));
  Lock lock(mutex_);
  // The engine is idle, so this takes no time.
  if (slot.model.paused) slot.model.async_llm().engine().pause(engine::PauseMode::kKeep);
  slot.state = State::kLoaded;
  slot.last_used = Clock::now();
  slot.failure.clear();
  ++slot.loads;
  settle(slot, lock);
}

std::vector<std::string> ModelPool::exceeded_with(const Slot& slot) const {
  std::vector<size_t> models = {slot.index};
  for (const Slot& other : slots_) {
    if (other.is_reserved) models.push_back(other.index);
  }
  return budget_->exceeded(models);
}

// An idle model before a busy one, and of those the one that was used longest ago. A busy one stays chosen.
ModelPool::Slot* ModelPool::choose_victim(const std::vector<std::string>& devices) {
  const auto rank = [](const Slot& slot) {
    return std::tuple(slot.leases > 0, !slot.is_draining, slot.last_used);
  };
  Slot* victim = nullptr;
  for (Slot& slot : slots_) {
    if (slot.state != State::kLoaded || slot.model.is_pinned()) continue;
    const auto helps = [&](const std::string& device) { return budget_->uses(slot.index, device); };
    if (std::ranges::any_of(devices, helps) && (victim == nullptr || rank(slot) < rank(*victim)))
      victim = &slot;
  }
  return victim;
}

// Loads get their room in the order in which they ask, so that a large model is not passed over for ever.
void ModelPool::make_room(Slot& slot, Lock& lock) {
  queue_for_room_.push_back(&slot);
  changed_.wait(lock, [&] { return is_stopping_ || queue_for_room_.front() == &slot; });
  std::string failure;
  while (true) {
    failure = is_stopping_ ? kShuttingDown : budget_->shortage(slot.index);
    const std::vector<std::string> devices = exceeded_with(slot);
    if (!failure.empty() || devices.empty()) break;
    Slot* victim = choose_victim(devices);
    const auto is_changing = [](const Slot& other) {
      return other.is_reserved && other.state != State::kLoaded;
    };
    if (victim != nullptr && victim->leases == 0) {
      log::info(fmt::format("unloading {}, to make room for {}", victim->model.name(), slot.model.name()));
      unload(*victim, lock);
    } else if (victim != nullptr && victim->model.paused && slot.sleep_level > 0) {
      // A sleep or a waking waits for this load, and /resume waits for that.
      failure = fmt::format("the model {} has to make room, but is paused with open requests",
                            victim->model.name());
      break;
    } else if (victim != nullptr || std::ranges::any_of(slots_, is_changing)) {
      if (victim != nullptr) victim->is_draining = true;
      changed_.wait_for(lock, kLookAgain);
    } else {
      failure = "pinned models take the budget (--models-memory-bytes)";
      break;
    }
  }
  slot.is_reserved = failure.empty();
  for (Slot& other : slots_) {
    if (std::exchange(other.is_draining, false)) settle(other, lock);
  }
  std::erase(queue_for_room_, &slot);
  changed_.notify_all();
  if (!failure.empty()) throw Unavailable(failure);
}

void ModelPool::unload(Slot& slot, Lock& lock) {
  slot.state = State::kUnloading;
  lock.unlock();
  slot.model.unload();
  lock.lock();
  slot.state = State::kUnloaded;
  slot.is_reserved = slot.is_draining = false;
  settle(slot, lock);
}

void ModelPool::pause(Serving& model, engine::PauseMode mode, bool clears_cache) {
  model.refusing = mode != engine::PauseMode::kKeep;
  model.paused = true;
  const Lease held = lease_if_loaded(model);
  if (!held) return;
  model.async_llm().engine().pause(mode);
  if (clears_cache) model.async_llm().engine().reset_prefix_cache_in_memory();
}

void ModelPool::sleep(Serving& model, int level, engine::PauseMode mode) {
  if (level == 0 || !model.reloader().can_unload()) {
    if (level > 0) log::warning("under mpirun and with --replay, /sleep only pauses, and frees no memory");
    return pause(model, mode, level > 0);
  }
  Slot& slot = slot_of(model);
  Lock lock(mutex_);
  model.refusing = mode != engine::PauseMode::kKeep;
  model.paused = true;
  slot.sleep_level = level;
  if (model.refusing) refuse_waiters(slot, "the model is asleep; POST /wake_up", lock);
  while (!is_stopping_ && slot.state != State::kUnloaded) {
    slot.reloads_on_wake = slot.reloads_on_wake || slot.state == State::kLoaded;
    if (slot.state == State::kLoaded && slot.leases == 0) {
      unload(slot, lock);
      log::info(fmt::format("{} is asleep at level {}", model.name(), level));
      break;
    }
    // A request that already had its lease may reach the engine later still, so this is repeated.
    if (slot.state == State::kLoaded) {
      Lease held = lease(slot, false);
      lock.unlock();
      llm::EngineClient& engine = model.async_llm().engine();
      mode == engine::PauseMode::kAbort ? engine.pause(mode) : engine.unpause();
      held.reset();
      lock.lock();
    }
    changed_.wait_for(lock, kAbortAgain, [&] { return slot.state == State::kLoaded && slot.leases == 0; });
  }
}

void ModelPool::wake(Serving& model) {
  Slot& slot = slot_of(model);
  Lock lock(mutex_);
  if (slot.reloads_on_wake && slot.state == State::kUnloaded) {
    start_load(slot);
    changed_.wait(lock, [&] { return is_stopping_ || slot.state != State::kLoading; });
    if (is_stopping_) throw Unavailable(kShuttingDown);
    if (!slot.failure.empty()) throw Unavailable(slot.failure);
  }
  slot.reloads_on_wake = false;
  slot.sleep_level = 0;
  model.paused = model.refusing = false;
  if (slot.state == State::kLoaded) model.async_llm().engine().unpause();
  settle(slot, lock);
}

}  // namespace sluice::server
