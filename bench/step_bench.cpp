// Times single steps of a model with no server around them, for tuning and profiling the backend.
//
//   step_bench MODEL [--int8 | --int4] [--fp8-cache | --int8-cache] SEQUENCESxROWS[+DRAFT][@DEPTH]...
//
// The cache holds zeros, which cost what any values do.
#include <algorithm>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/backends.h"
#include "base/cpu_count.h"
#include "command.h"
#include "models/model.h"
#include "shape.h"

namespace {

using namespace sluice;
using namespace sluice::bench;

void time_steps(ModelRunner& runner, const Shape& shape) {
  const CacheLayout& layout = runner.cache_layout();
  // Memory that was never written is one shared page of zeros, and would read at the speed of the cache.
  for (int group = 0; group < std::ssize(layout.groups); ++group) {
    const std::vector<std::byte> zeros(layout.groups[group].block_bytes);
    for (BlockId block = 0; block < shape.sequences * blocks_each(shape); ++block)
      runner.write_block(group, block, zeros);
  }

  StepInput batch = step_of(shape, layout);
  std::mt19937 random(1);
  std::vector<double> times;
  for (const auto start = Clock::now(); times.size() < 2 || seconds_since(start) < 1.5;) {
    for (Token& token : batch.tokens) token = static_cast<Token>(random() % runner.vocab_size());
    const auto step_start = Clock::now();
    runner.run(batch);
    if (batch.sequences.front().draft_rows > 0)
      runner.accept_drafts(std::vector(shape.sequences, shape.draft_rows));
    times.push_back(seconds_since(step_start));
  }
  std::ranges::sort(times);
  const double median = times[(times.size() - 1) / 2];
  std::printf("%-14s median %8.2f ms  best %8.2f ms  %7.1f tokens/s\n", shape.name.c_str(), median * 1e3,
              times[0] * 1e3, static_cast<double>(batch.tokens.size()) / median);
}

void run(const std::vector<std::string>& arguments) {
  Precision precision;
  std::vector<Shape> shapes;
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (arguments[i] == "--int8" || arguments[i] == "--int4") {
      precision.quantization_bits = arguments[i].back() - '0';
    } else if (arguments[i] == "--fp8-cache" || arguments[i] == "--int8-cache") {
      precision.fp8_cache = true;
      precision.prefer_int8_cache = arguments[i] == "--int8-cache";
    } else {
      shapes.emplace_back(arguments[i]);
    }
  }
  if (shapes.empty())
    throw std::invalid_argument("give a model and at least one shape, such as 1x512 or 16x1@128");

  const auto start = Clock::now();
  const models::Model model = models::load(arguments[0]);
  const auto pool = std::make_shared<ThreadPool>(usable_cores());
  const std::unique_ptr<Backend> backend = make_cpu_backend(precision, pool);
  const MemoryProfile profile = backend->profile(model.graph, {});
  const auto runner = backend->compile(model.graph, limits_for(shapes, profile.layout));
  std::printf("%zu MB of weights loaded in %.2f s; %s on %d threads\n", profile.weight_bytes / 1000000,
              seconds_since(start), backend->kernels().c_str(), pool->size());
  for (const Shape& shape : shapes) time_steps(*runner, shape);
}

}  // namespace

int main(int count, char** arguments) { return run_command(count, arguments, run); }
