// Projects a model's steps onto a machine with many cores, and checks the method against two real ones. It
// prints a line of JSON for each shape. docs/cpu-threads.md has the method, and projection.py makes its
// table.
//
//   projection MODEL [--dummy] [--fp8-cache] [--jobs] [--cores N] [--barrier-us N] [--bandwidth-gb N]
//   SHAPE...
#include <algorithm>
#include <cstdio>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/backends.h"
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
    RecordedJob::Item total;
    for (const RecordedJob::Item& item : job.items)
      total = {total.seconds + item.seconds, total.bytes + item.bytes};
    std::fprintf(stderr, "%8.1f us alone, then %6zu items of %8.2f MB: %9.1f us, ideally %9.1f\n",
                 job.seconds_before * 1e6, job.items.size(), total.bytes / 1e6,
                 replay_items(job, machine) * 1e6,
                 std::max(total.seconds / machine.cores, total.bytes / machine.bytes_per_second) * 1e6);
  }
}

void project(ModelRunner& runner, ThreadPool& pool, const Shape& shape, const Settings& settings) {
  const StepInput step = prepare_step(runner, shape);
  const auto record = [&](std::optional<Recording>& best, int cores) {
    clear_states(runner, step);
    Recording recording(pool, cores, [&] { runner.run(step); });
    if (best) recording.keep_best_times(*best);
    best = std::move(recording);
  };
  std::optional<Recording> pair;
  std::optional<Recording> many;
  double real = INFINITY;
  const Clock::time_point start = Clock::now();
  for (int round = 0; round == 0 || seconds_since(start) < (round < 3 ? 3 : 0.7); ++round) {
    clear_states(runner, step);
    const Clock::time_point step_start = Clock::now();
    runner.run(step);
    real = std::min(real, seconds_since(step_start));
    record(pair, 2);
    record(many, settings.machine.cores);
  }

  const Machine& machine = settings.machine;
  Machine two = machine;
  two.cores = 2;
  two.barrier_seconds = kPairBarrierSeconds;
  const double alone = std::min(pair->seconds(), many->seconds());
  const auto bytes = static_cast<double>(std::min(pair->bytes, many->bytes));
  if (settings.lists_jobs) list_jobs(*many, machine);
  std::printf(R"({"shape": "%s", "one_core": %g, "two_real": %g, "two_projected": %g, "ideal": %g, )"
              R"("projected": %g, "serial": %g, "jobs": %zu, "bytes": %g})"
              "\n",
              shape.name.c_str(), alone, real, replay(pair->jobs(), two),
              std::max(alone / machine.cores, bytes / machine.bytes_per_second),
              replay(many->jobs(), machine), many->serial_seconds(), many->jobs().size() - 1, bytes);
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
  const std::unique_ptr<Backend> backend = make_cpu_backend(settings.precision, pool);
  InOrder in_order;
  pool->record(&in_order, settings.machine.cores);
  const auto runner =
      backend->compile(model.graph, limits_for(settings.shapes, backend->profile(model.graph, {}).layout));
  pool->record(nullptr);
  for (const Shape& shape : settings.shapes) project(*runner, *pool, shape, settings);
}

}  // namespace

int main(int count, char** arguments) { return run_command(count, arguments, run); }
