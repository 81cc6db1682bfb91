// Streams, events and graphs.
//
// Work runs as late as the driver's rules allow: when the host waits for it, or for something that follows
// it. Of two pieces of work in no stated order, the later runs first. So a missing wait gives a wrong result.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "emulator/error.h"

namespace sluice::emulator {

using Work = std::function<void()>;

struct Task;
using Tasks = std::vector<std::shared_ptr<Task>>;

struct Task {
  uint64_t number;  // in the order of submission
  int device;
  Work work;
  Tasks after;
  bool is_taken = false;
};

// These tasks and all that they follow, in the order to run them, apart from those that were taken before.
Tasks take_in_order(const Tasks& tasks);

struct Stream;

struct Capture {
  Stream* origin;  // null once it has ended
  CUstreamCaptureMode mode;
  std::thread::id thread;
  size_t tasks = 0;
  bool is_invalidated = false;
  bool has_collective = false;
};

struct Stream {
  int device;
  bool is_blocking;  // ordered with the legacy default stream
  bool is_legacy = false;
  Tasks tail;  // what its next task follows
  size_t pending = 0;
  std::shared_ptr<Capture> capture;
  Tasks captured_tail;
  uint64_t depth = 0;  // the longest chain of launches that its next task follows
};

struct Event {
  int device;
  bool is_timed;
  Tasks recorded;
  std::shared_ptr<Capture> capture;  // if it was last recorded in one
  std::shared_ptr<double> milliseconds;
  uint64_t depth = 0;
};

struct Graph {
  int device;
  std::vector<Work> nodes;  // in the order to run them
  bool has_collective = false;
};

// The same type, but handles of the two are not interchangeable.
struct ExecutableGraph : Graph {};

}  // namespace sluice::emulator
