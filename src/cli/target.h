// Where the models run: on this machine's CPU, on ggml's devices, or on the CPUs of several ranks.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/memory.h"
#include "cli/settings.h"
#include "graph/graph.h"

namespace sluice::cli {

// It refers to the graphs that it was made for.
class Target {
 public:
  virtual ~Target() = default;

  // Whatever computes, by a name that changes when its results may.
  virtual std::string kernels() const = 0;
  virtual std::string summary() const = 0;  // for the log
  // What there is and what the graphs take, with nothing from the flags.
  virtual MemoryRequest memory() const = 0;
  // `graph` is an index among them. The program does not refer to the target.
  virtual std::unique_ptr<ModelRunner> compile(size_t graph, const Limits& limits) const = 0;
};

// Logs what the backend says of the graphs.
std::unique_ptr<Target> make_target(std::unique_ptr<Backend> backend, const std::vector<const Graph*>& graphs,
                                    const Limits& steps);

// The first graph is the served model's. `steps` need give no pool's size. Logs its choice, and reads no
// weight.
std::unique_ptr<Target> choose_target(const Settings& settings, const std::vector<const Graph*>& graphs,
                                      const Limits& steps);

}  // namespace sluice::cli
