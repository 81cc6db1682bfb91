#include "emulator/machine/launch.h"

#include <algorithm>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <random>

#include "emulator/machine/counters.h"
#include "emulator/machine/warp.h"

namespace sluice::emulator {
namespace {

constexpr int kBarriers = 16;
// A warp gives way after this many branches, in case it spins on a flag that another warp sets.
constexpr uint64_t kBranchesPerSlice = 1 << 14;
constexpr uint64_t kMostBranchesPerBlock = 1 << 26;

// Lanes of a warp that are at the same op.
struct Path {
  enum State { kReady, kAwaitingLanes, kAtBarrier };

  uint32_t at;
  Mask lanes;
  State state = kReady;
};

struct ScheduledWarp : Warp {
  int index = 0;
  std::vector<Path> paths;  // all but the one that is running

  void park(Path path) {
    if (path.lanes == 0) return;
    for (Path& other : paths) {
      if (other.at != path.at || other.state != path.state) continue;
      other.lanes |= path.lanes;
      return;
    }
    paths.push_back(path);
  }

  // The living lanes that `active` name in the member mask of a kConverge or kSyncWarp.
  Mask members(const Op& op, Mask active) {
    if (op.operands[0] == kNoSlot) return alive;
    const uint32_t* masks = lanes(op.operands[0]);
    Mask named = 0;
    Mask naming_themselves = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      named |= masks[lane] & -(active >> lane & 1);
      naming_themselves |= masks[lane] & 1U << lane;
    }
    require((active & ~naming_themselves) == 0, CUDA_ERROR_ILLEGAL_INSTRUCTION,
            "lanes {:#010x} are not in their own member mask", active & ~naming_themselves);
    return named & alive;
  }
};

struct Barrier {
  uint32_t expected_warps = 0;  // 0 for all that have not exited
  uint32_t arrived_warps = 0;
  uint32_t true_threads = 0;
  std::vector<ScheduledWarp*> waiting;
};

// Runs the blocks of one launch, in the same registers and shared memory.
class BlockRunner {
 public:
  BlockRunner(const Program& program, Launch& launch, Memory& memory, int device, Counters* counters,
              std::mt19937& random)
      : program_(program),
        launch_(launch),
        random_(random),
        threads_(launch.block[0] * launch.block[1] * launch.block[2]),
        memory_{memory, device, launch.parameters, counters},
        warps_(round_up(threads_, kLanes) / kLanes) {
    memory_.shared.resize(program.shared_bytes + launch.dynamic_shared_bytes);
    Warp::Register poisoned;
    poisoned.lanes.fill(kPoison);
    for (int index = 0; ScheduledWarp & warp : warps_) {
      warp.index = index++;
      warp.block = &memory_;
      warp.registers.assign(program.slots, poisoned);
      warp.local.resize(size_t{program.local_bytes} * kLanes);
      for (const auto& [slot, wide, value] : program.constants) {
        wide ? warp.broadcast(slot, value, kAllLanes) : warp.broadcast(slot, uint32_t(value), kAllLanes);
      }
      for (const auto& [slot, which] : program.specials) {
        for (int lane = 0; lane < kLanes; ++lane) warp.lanes(slot)[lane] = special(which, warp.index, lane);
      }
    }
  }

  void run(const Dim3& index) {
    index_ = index;
    branches_ = 0;
    barriers_ = {};
    memory_.races.begin_block();
    living_warps_ = warps_.size();
    poison(memory_.shared.data(), memory_.shared.size());
    for (ScheduledWarp& warp : warps_) start(warp);
    while (!ready_.empty()) {
      std::swap(ready_[random_() % ready_.size()], ready_.back());
      ScheduledWarp& warp = *ready_.back();
      ready_.pop_back();
      run_warp(warp);
    }
    for (const ScheduledWarp& warp : warps_) {
      if (warp.alive == 0) continue;
      fault(CUDA_ERROR_LAUNCH_TIMEOUT, warp, program_.ops[warp.paths[0].at],
            "deadlock: the other warps never come to this barrier");
    }
  }

 private:
  uint32_t special(Special which, int warp, int lane) const {
    const uint32_t thread = warp * kLanes + lane;
    const auto [width, height, depth] = launch_.block;
    const Dim3 thread_index = {thread % width, thread / width % height, thread / width / height};
    const std::array vectors = {thread_index, launch_.block, index_, launch_.grid};
    const Mask below = (1U << lane) - 1;
    switch (which) {
      case Special::kLane:
        return lane;
      case Special::kWarp:
        return warp;
      case Special::kLanesBelow:
        return below;
      case Special::kLanesUpTo:
        return below | 1U << lane;
      case Special::kThisLane:
        return 1U << lane;
      case Special::kLanesFrom:
        return ~below;
      case Special::kLanesAbove:
        return ~(below | 1U << lane);
      case Special::kDynamicSharedBytes:
        return launch_.dynamic_shared_bytes;
      case Special::kDynamicSharedBase:
        return kSharedBase + program_.shared_bytes;
      default:
        return vectors[static_cast<int>(which) / 3][static_cast<int>(which) % 3];
    }
  }

  void start(ScheduledWarp& warp) {
    warp.alive = kAllLanes >> std::max(0, (warp.index + 1) * kLanes - threads_);
    warp.paths = {{0, warp.alive}};
    warp.copies.clear();
    poison(warp.local.data(), warp.local.size());
    for (const auto& [slot, which] : program_.specials) {
      if (which < Special::kBlockIndex || which >= Special::kGridSize) continue;
      warp.broadcast(slot, special(which, 0, 0), kAllLanes);
    }
    ready_.push_back(&warp);
  }

  void run_warp(ScheduledWarp& warp) {
    slice_end_ = branches_ + kBranchesPerSlice;
    while (const std::optional<Path> path = take_ready_path(warp)) {
      if (branches_ >= slice_end_) {
        if (branches_ > kMostBranchesPerBlock) {
          fault(CUDA_ERROR_LAUNCH_TIMEOUT, warp, program_.ops[path->at],
                "the block loops for ever, or waits for another block");
        }
        warp.park(*path);
        ready_.push_back(&warp);
        return;
      }
      run_path(warp, *path);
    }
    if (warp.alive != 0) return arrive(warp);
    --living_warps_;
    for (Barrier& barrier : barriers_) release_if_complete(barrier);
  }

  std::optional<Path> take_ready_path(ScheduledWarp& warp) {
    Mask at_sync_warp = 0;
    for (const Path& path : warp.paths) {
      if (path.state == Path::kAwaitingLanes && program_.ops[path.at].control == Control::kSyncWarp) {
        at_sync_warp |= path.lanes;
      }
    }
    for (size_t i = 0; i < warp.paths.size();) {
      const Path path = warp.paths[i];
      const Op& op = program_.ops[path.at];
      const Mask present = op.control == Control::kSyncWarp ? at_sync_warp : path.lanes;
      if (path.state == Path::kAwaitingLanes && (warp.members(op, path.lanes) & ~present) == 0) {
        warp.paths.erase(warp.paths.begin() + i);
        warp.park({path.at + 1, path.lanes});
      } else {
        ++i;
      }
    }
    const auto first = std::ranges::min_element(warp.paths, {}, [&](const Path& path) {
      return path.state == Path::kReady ? program_.ranks[path.at] : UINT32_MAX;
    });
    if (first == warp.paths.end() || first->state != Path::kReady) return std::nullopt;
    const Path path = *first;
    warp.paths.erase(first);
    return path;
  }

  // Runs until the path exits, must wait, splits, or may meet another.
  void run_path(ScheduledWarp& warp, const Path& path) {
    const Op* const ops = program_.ops.data();
    const Mask lanes = path.lanes;
    const Op* op = ops + path.at;
    try {
      for (;; ++op) {
        Mask active = lanes;
        if (op->guard != kNoSlot) active &= warp.true_lanes(op->guard) ^ (op->guard_negated ? kAllLanes : 0);
        if (active == 0) continue;
        if (op->run != nullptr) {
          op->run(warp, *op, active);
          continue;
        }
        const auto at = static_cast<uint32_t>(op - ops);
        switch (op->control) {
          case Control::kLabel:
            if (warp.paths.empty() || at == path.at) continue;
            warp.park({at, active});
            break;
          case Control::kBranch:
            if (++branches_ < slice_end_ && active == lanes && warp.paths.empty()) {
              op = ops + op->immediate;
              continue;
            }
            warp.park({static_cast<uint32_t>(op->immediate), active});
            break;
          case Control::kConverge:
          case Control::kSyncWarp:
            if ((warp.members(*op, active) & ~active) == 0) continue;
            warp.park({at, active, Path::kAwaitingLanes});
            break;
          case Control::kBarrier:
          case Control::kArrive:
            warp.park({at, active, Path::kAtBarrier});
            break;
          default:
            warp.alive &= ~active;
        }
        return warp.park({at + 1, lanes & ~active});
      }
    } catch (const Error& error) {
      fault(error.code, warp, *op, error.what());
    }
  }

  // None of the warp's lanes can go on, which is right only if all of them are at one barrier.
  void arrive(ScheduledWarp& warp) {
    Path& path = warp.paths[0];
    const Op& op = program_.ops[path.at];
    if (warp.paths.size() > 1) {
      const Path& other = warp.paths[1];
      fault(CUDA_ERROR_LAUNCH_TIMEOUT, warp, op,
            fmt::format("deadlock: lanes {:#010x} wait here for lanes {:#010x}, which wait at line {}",
                        path.lanes, other.lanes, program_.ops[other.at].line));
    }
    const int leader = std::countr_zero(path.lanes);
    const uint32_t number = warp.lanes(op.operands[0])[leader];
    const uint32_t threads = warp.lanes(op.operands[1])[leader];
    if (number >= kBarriers || threads % kLanes != 0) {
      fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, warp, op,
            fmt::format("there is no barrier {} of {} threads", number, threads));
    }
    Barrier& barrier = barriers_[number];
    barrier.expected_warps = threads / kLanes;
    ++barrier.arrived_warps;
    barrier.true_threads += std::popcount(warp.true_lanes(op.operands[2]) & path.lanes);
    if (op.control == Control::kArrive) {
      resume(warp);
    } else {
      barrier.waiting.push_back(&warp);
    }
    release_if_complete(barrier);
  }

  void release_if_complete(Barrier& barrier) {
    if (barrier.arrived_warps < (barrier.expected_warps == 0 ? living_warps_ : barrier.expected_warps))
      return;
    for (ScheduledWarp* warp : barrier.waiting) {
      warp->broadcast(program_.ops[warp->paths[0].at].operands[3], barrier.true_threads, warp->alive);
      resume(*warp);
    }
    barrier.waiting.clear();
    barrier.arrived_warps = barrier.true_threads = 0;
  }

  void resume(ScheduledWarp& warp) {
    warp.paths[0] = {warp.paths[0].at + 1, warp.alive};
    ready_.push_back(&warp);
  }

  [[noreturn]] void fault(CUresult code, const ScheduledWarp& warp, const Op& op,
                          const std::string& message) const {
    fail(code, "kernel {}, block ({}, {}, {}), warp {}, line {}: {}", program_.name, index_[0], index_[1],
         index_[2], warp.index, op.line, message);
  }

  const Program& program_;
  const Launch& launch_;
  std::mt19937& random_;
  int threads_;
  BlockMemory memory_;
  std::vector<ScheduledWarp> warps_;
  Dim3 index_{};
  std::vector<ScheduledWarp*> ready_;
  std::array<Barrier, kBarriers> barriers_;
  uint32_t living_warps_ = 0;
  uint64_t branches_ = 0;
  uint64_t slice_end_ = 0;
};

// The caller's thread may flush subnormals or round another way.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

void append_counters(const char* path, const Program& program, const Launch& launch, int device,
                     const Counters& counters) {
  std::FILE* file = std::fopen(path, "a");
  require(file != nullptr, CUDA_ERROR_OPERATING_SYSTEM, "SLUICE_EMULATOR_COUNTERS: cannot write to {}", path);
  const auto list = [](const Dim3& size) { return fmt::format("[{}, {}, {}]", size[0], size[1], size[2]); };
  fmt::print(file,
             "{{\"kernel\": \"{}\", \"grid\": {}, \"block\": {}, \"shared_bytes\": {}, \"device\": {}, "
             "\"depth\": {}, {}}}\n",
             program.name, list(launch.grid), list(launch.block),
             program.shared_bytes + launch.dynamic_shared_bytes, device, launch.depth, counters.json());
  std::fclose(file);
}

}  // namespace

void run_kernel(const Program& program, Launch launch, Memory& memory, int device, uint64_t seed) {
  const DefaultFloatEnvironment environment;
  const char* counters_path = std::getenv("SLUICE_EMULATOR_COUNTERS");
  Counters counters;
  std::mt19937 random(seed);
  BlockRunner runner(program, launch, memory, device, counters_path != nullptr ? &counters : nullptr, random);

  const auto [width, height, depth] = launch.grid;
  std::vector<uint64_t> order(uint64_t{width} * height * depth);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (const uint64_t block : order) {
    runner.run({uint32_t(block % width), uint32_t(block / width % height), uint32_t(block / width / height)});
  }
  if (counters_path != nullptr) append_counters(counters_path, program, launch, device, counters);
}

}  // namespace sluice::emulator
