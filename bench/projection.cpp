// Projects a model's steps onto a machine with many cores, and checks the method against two real ones. It
// prints a line of JSON for each shape. docs/cpu-threads.md has the method, and projection.py makes its
// table.
//
//   projection MODEL [--dummy] [--fp8-cache] [--jobs] [--cores N] [--barrier-us N] [--bandwidth-gb N]
//              [--layer-share FRACTION] SEQUENCESxROWS[@DEPTH]...
#include <algorithm>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/cpu/backend.h"
#include "command.h"
#include "models/model.h"
#include "replay.h"
#include "shape.h"

namespace {

using namespace sluice;
using namespace sluice::bench;

// Beyond this depth all sequences read one set of blocks, which no cache can hold, to save memory.
constexpr int kSharedDepth = 65536;
// Between two cores on one die.
constexpr double kPairBarrierSeconds = 5e-7;

struct Settings {
  Machine machine;
  Precision precision;
  models::LoadOptions load;
  double layer_share = 1;  // of the whole model's layers, that this one has
  bool lists_jobs = false;
  std::vector<Shape> shapes;
};

// Memory that was never written is one shared page of zeros, and would read at the speed of the cache.
StepInput prepare_step(ModelRunner& runner, const Shape& shape) {
  const CacheLayout& layout = runner.cache_layout();
  StepInput step = step_of(shape, layout);
  std::mt19937 random(1);
  for (Token& token : step.tokens) token = static_cast<Token>(random() % runner.vocab_size());
  for (int group = 0; group < std::ssize(layout.groups); ++group) {
    const int window = layout.groups[group].window;
    const int shared = window == 0 && shape.depth > kSharedDepth ? shape.depth / kBlockTokens : 0;
    const int first = window == 0 ? 0 : std::max(0, shape.depth - window) / kBlockTokens;
    const std::vector<std::byte> zeros(layout.groups[group].block_bytes);
    for (StepSequence& sequence : step.sequences) {
      std::vector<BlockId>& table = sequence.block_tables[group];
      std::iota(table.begin(), table.begin() + shared, 0);
      for (size_t at = sequence.first_row == 0 ? first : std::max(first, shared); at < table.size(); ++at)
        runner.write_block(group, table[at], zeros);
    }
  }
  return step;
}

// With the same state, every run routes its rows to the same experts.
void clear_states(ModelRunner& runner, const StepInput& step) {
  const std::vector<std::byte> zeros(runner.cache_layout().state_bytes);
  for (const StepSequence& sequence : step.sequences) {
    if (!zeros.empty()) runner.write_state(sequence.state_slot, zeros);
  }
}

void list_jobs(const Recording& recording, const Machine& machine) {
  for (const RecordedJob& job : recording.jobs()) {
    std::fprintf(stderr, "%8.1f us alone, then %6zu items of %8.2f MB: %9.1f us, ideally %9.1f\n",
                 job.seconds_before * 1e6, job.items.size(), job.total().bytes / 1e6,
                 replay_items(job, machine) * 1e6, ideal_seconds(job.total(), machine) * 1e6);
  }
}

void project(ModelRunner& runner, ThreadPool& pool, const Shape& shape, const Settings& settings) {
  const Machine& machine = settings.machine;
  const StepInput step = prepare_step(runner, shape);
  const auto record = [&](int cores) {
    clear_states(runner, step);
    return Recording(pool, cores, [&] { runner.run(step); });
  };
  std::vector<Recording> pair_runs;
  std::vector<Recording> many_runs;
  std::vector<double> real;
  const Clock::time_point start = Clock::now();
  while (real.empty() || seconds_since(start) < (real.size() < 3 ? 1.2 : 0.4)) {
    clear_states(runner, step);
    const Clock::time_point step_start = Clock::now();
    runner.run(step);
    real.push_back(seconds_since(step_start));
    pair_runs.push_back(record(2));
    many_runs.push_back(record(machine.cores));
  }
  const Recording pair = Recording::median_of(pair_runs);
  Recording many = Recording::median_of(many_runs);
  many.scale_ends(settings.layer_share);
  if (settings.lists_jobs) list_jobs(many, machine);

  Machine two = machine;
  two.cores = 2;
  two.barrier_seconds = kPairBarrierSeconds;
  // Work that is added by dividing it more finely is no part of the ideal.
  const Recording& least = pair.seconds() < many.seconds() ? pair : many;
  double by_job = least.serial_seconds() / machine.cores;
  for (const RecordedJob& job : least.jobs()) by_job += ideal_seconds(job.total(), machine);
  std::printf(R"({"shape": "%s", "one_core": %g, "two_real": %g, "two_projected": %g, "ideal": %g, )"
              R"("ideal_by_job": %g, "projected": %g, "serial": %g, "jobs": %zu})"
              "\n",
              shape.name.c_str(), least.seconds(), std::ranges::min(real), replay(pair.jobs(), two),
              ideal_seconds({least.seconds(), static_cast<double>(least.bytes)}, machine), by_job,
              replay(many.jobs(), machine), many.serial_seconds(), many.jobs().size() - 1);
  std::fflush(stdout);
}

Settings read_settings(const std::vector<std::string>& arguments) {
  Settings settings;
  for (size_t i = 1; i < arguments.size(); ++i) {
    const std::string& word = arguments[i];
    const auto number = [&](double least) {
      const double value = ++i < arguments.size() ? std::strtod(arguments[i].c_str(), nullptr) : NAN;
      if (!(value >= least && value <= 1e6))
        throw std::invalid_argument(word + " needs a number from " + std::to_string(static_cast<int>(least)));
      return value;
    };
    if (word == "--dummy") {
      settings.load.source = models::WeightSource::kDummy;
    } else if (word == "--fp8-cache") {
      settings.precision.fp8_cache = true;
    } else if (word == "--jobs") {
      settings.lists_jobs = true;
    } else if (word == "--layer-share") {
      settings.layer_share = number(0);
    } else if (word == "--cores") {
      settings.machine.cores = static_cast<int>(number(2));
    } else if (word == "--barrier-us") {
      settings.machine.barrier_seconds = number(0) * 1e-6;
    } else if (word == "--bandwidth-gb") {
      settings.machine.bytes_per_second = number(1) * 1e9;
    } else {
      settings.shapes.emplace_back(word);
    }
  }
  if (settings.shapes.empty())
    throw std::invalid_argument("give a model and at least one shape, such as 1x512 or 16x1@1000");
  return settings;
}

// Jobs run as they come, for a pool that only has to be large while the model is compiled.
class InOrder final : public ThreadPool::Recorder {
 public:
  void run(const ThreadPool::Job& job) override { job.call(job.body, 0, job.count, 0); }
};

void run(const std::vector<std::string>& arguments) {
  const Settings settings = read_settings(arguments);
  const models::Model model = models::load(arguments[0], settings.load);
  const auto pool = std::make_shared<ThreadPool>(2);
  const cpu::CpuBackend backend(settings.precision, pool);
  InOrder in_order;
  pool->record(&in_order, settings.machine.cores);
  const auto runner =
      backend.compile(model.graph, limits_for(settings.shapes, backend.profile(model.graph, {}).layout));
  pool->record(nullptr);
  for (const Shape& shape : settings.shapes) project(*runner, *pool, shape, settings);
}

}  // namespace

int main(int count, char** arguments) { return run_command(count, arguments, run); }
