// How a job's items are divided among threads. The pool runs this schedule, and bench/projection replays it.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>

namespace sluice {

// How many items a thread claims at once. Between these bounds, claims shrink as a range nears its end.
struct WorkClaim {
  int least = 1;
  int most = INT_MAX;
};

// The items that are left of one thread's share. It claims from the front, and others steal from the back.
struct alignas(8) WorkRange {
  int first = 0;
  int end = 0;

  // Of `count` items, the share from `before / total` to `through / total`.
  static WorkRange share(int count, int before, int through, int total) {
    const auto bound = [&](int64_t part) { return static_cast<int>((count * part + total - 1) / total); };
    return {bound(before), bound(through)};
  }

  // A thread's share of items that are dealt out in turn. Its item `i` is the job's `i * threads + thread`.
  static WorkRange dealt(int count, int thread, int threads) {
    return {0, (count - thread + threads - 1) / threads};
  }

  int size() const { return end - first; }

  // Removes a claim and returns it. A quarter leaves enough to steal from a thread that has been slowed.
  WorkRange take(WorkClaim claim, bool steals) {
    const int taken = std::min(size(), std::max(claim.least, std::min(size() / 4, claim.most)));
    if (steals) {
      end -= taken;
      return {end, end + taken};
    }
    first += taken;
    return {first - taken, first};
  }
};

// The range that a thread goes to at each turn: its own, then those of its NUMA node, then all the others.
inline int range_at_turn(int turn, int thread, WorkRange node_threads, int threads) {
  if (turn >= node_threads.size()) return (node_threads.first + turn) % threads;
  return node_threads.first + (thread - node_threads.first + turn) % node_threads.size();
}

}  // namespace sluice
