// Single steps of the CUDA backend on random weights, with no server around them. Each shape gives lines of
// JSON.
//
//   cuda_step FOLDER [--fp8-cache] MODE SEQUENCESxROWS[@DEPTH]...
//
//   --once  runs the step, with logits for all of its rows, and gives its count of launches: for the emulator
//   --time  gives the microseconds of the whole step, and of each kernel, replayed as CUDA graphs
//   --host  gives the host's CPU time to prepare the step and its sampling; it needs no GPU
#include <cstdio>
#include <ctime>
#include <map>
#include <numeric>
#include <set>

#include "backends/cuda/kernels/gemm.h"
#include "backends/cuda/program.h"
#include "backends/cuda/sampler.h"
#include "base/cpu_count.h"
#include "command.h"
#include "executor/step_validator.h"
#include "models/model.h"
#include "shape.h"

namespace {

using namespace sluice;
using namespace sluice::bench;

constexpr int kH100Multiprocessors = 132;

void time_host(cuda::Program& program, const StepValidator& validator, const Shape& shape) {
  const StepInput input = step_of(shape, program.cache.whole);
  const SamplingParams params;
  const TokenHistory history(params, {});
  const cuda::DeviceLogits logits{.rows = shape.sequences,
                                  .width = program.outputs.find(kMainOutput)->second.width};
  cuda::StepRows rows;
  cuda::SampleBatch samples;
  constexpr int kRepeats = 200;
  const std::clock_t start = std::clock();
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    validator.check(input);
    rows.assign(input, false);
    program.devices[0].lists.encode(rows);
    samples.clear();
    for (int row = 0; row < shape.sequences; ++row)
      samples.add({.row = row, .params = &params, .history = &history}, logits);
  }
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / kRepeats;
  std::printf("{\"shape\": \"%s\", \"microseconds\": %.1f}\n", shape.name.c_str(), seconds * 1e6);
}

// A GEMM is told from the others by its weights' shape.
std::string label_of(const cuda::KernelCall& call) {
  if (!call.kernel.name.starts_with("gemm_")) return call.kernel.name;
  const cuda::PackedMatrix& weights = static_cast<const cuda::GemmParams*>(call.params)->weights;
  return call.kernel.name + " " + std::to_string(weights.rows) + "x" + std::to_string(weights.columns);
}

// The model runner's work on one GPU, with a say in which launches are made.
class Steps {
 public:
  Steps(cuda::Program& program, const Limits& limits, const cuda::DevicePtr& device)
      : program_(program),
        pools_(place_pools(program.cache.whole, limits)),
        stream_(device),
        weights_(device, program.devices[0].weights.bytes()),
        activations_(device, program.devices[0].activation_bytes),
        cache_(device, pools_.bytes),
        memory_{weights_.address(), activations_.address()} {
    for (const size_t offset : pools_.offsets) memory_.pools.push_back(cache_.address() + offset);
    stream_.zero(cache_.address(), pools_.bytes);
    ThreadPool pool(usable_cores());
    program.devices[0].weights.upload(stream_, weights_.address(), pool);
  }

  // Returns how many launches have each label.
  std::map<std::string, int> run(const StepInput& input) {
    cuda::StepRows rows;
    rows.assign(input, false);
    const std::span<const std::byte> lists = program_.devices[0].lists.encode(rows);
    lists_ = cuda::DeviceBuffer(stream_.device(), lists.size());
    memory_.lists = lists_.address();
    stream_.upload(memory_.lists, lists);
    const auto count = [](const auto& items) { return static_cast<int>(items.size()); };
    const bool is_decode = input.tokens.size() == input.sequences.size();
    bounds_ = {{count(input.tokens), count(input.logit_rows), 0}, count(input.sequences), !is_decode};
    bounds_.has_long_chunks = !is_decode;
    std::map<std::string, int> launches;
    launch([&](const std::string& label) { return ++launches[label] > 0; });
    stream_.wait();
    return launches;
  }

  // Of the last step's launches that have this label, or of all of them if it is empty. Each layer has its
  // own weights and cache, so they come from DRAM as in a whole step.
  double seconds_of(const std::string& only) const {
    const cuda::GraphPtr graph = stream_.capture(
        [&] { launch([&](const std::string& label) { return only.empty() || label == only; }); });
    std::array<double, 9> times{};
    for (double& time : times) {
      const auto start = Clock::now();
      stream_.replay(graph);
      stream_.wait();
      time = seconds_since(start);
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

 private:
  void launch(const std::function<bool(const std::string&)>& is_wanted) const {
    const std::function<void(const cuda::KernelCall&)> run_kernel = [&](const cuda::KernelCall& call) {
      if (is_wanted(label_of(call))) stream_.launch(call);
    };
    for (const cuda::Stage& stage : program_.stages) {
      if (const int rows = bounds_.rows[stage.space]; rows > 0)
        stage.launch({memory_, program_.devices[0].lists, bounds_, rows, run_kernel});
    }
  }

  cuda::Program& program_;
  CachePlacement pools_;
  cuda::Stream stream_;
  cuda::DeviceBuffer weights_;
  cuda::DeviceBuffer activations_;
  cuda::DeviceBuffer cache_;
  cuda::DeviceBuffer lists_;
  cuda::Addresses memory_;
  cuda::StepBounds bounds_;
};

void run_step(Steps& steps, StepInput input, const Shape& shape, bool is_timed) {
  if (!is_timed) {
    input.logit_rows.resize(input.tokens.size());
    std::iota(input.logit_rows.begin(), input.logit_rows.end(), 0);
  }
  // Distinct tokens choose distinct experts.
  for (size_t row = 0; row < input.tokens.size(); ++row) input.tokens[row] = static_cast<Token>(row % 256);
  const auto print = [&](const std::string& label, int launches) {
    std::printf(R"({"shape": "%s", "kernel": "%s", "launches": %d)", shape.name.c_str(), label.c_str(),
                launches);
    if (is_timed) std::printf(R"(, "microseconds": %.1f)", steps.seconds_of(label) * 1e6);
    std::puts("}");
  };
  int total = 0;
  for (const auto& [label, launches] : steps.run(input)) {
    if (is_timed) print(label, launches);
    total += launches;
  }
  print("", total);
}

void run(const std::vector<std::string>& arguments) {
  Precision precision;
  std::string mode;
  std::vector<Shape> shapes;
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (arguments[i] == "--fp8-cache") {
      precision.fp8_cache = true;
    } else if (std::set<std::string>{"--once", "--time", "--host"}.contains(arguments[i])) {
      mode = arguments[i];
    } else {
      shapes.emplace_back(arguments[i]);
    }
  }
  if (mode.empty() || shapes.empty())
    throw std::invalid_argument(
        "give a folder, one of --once, --time and --host, and a shape such as 16x1@128");

  const models::Model model = models::load(arguments[0], {.source = models::WeightSource::kDummy});
  const std::array devices = {
      mode == "--host" ? cuda::DeviceInfo{.multiprocessors = kH100Multiprocessors, .total_bytes = 1}
                       : cuda::devices().front()};
  Limits limits =
      limits_for(shapes, cuda::Program(model.graph, limits_for(shapes, {}), precision, devices).cache.whole);
  for (const Shape& shape : shapes)
    limits.max_context = std::max(limits.max_context, shape.depth + shape.rows);
  if (mode == "--once") limits.max_logit_rows = limits.max_batch_tokens;
  cuda::Program program(model.graph, limits, precision, devices);
  const StepValidator validator(model.graph, program.cache.whole, limits);
  if (mode == "--host") {
    for (const Shape& shape : shapes) time_host(program, validator, shape);
    return;
  }
  Steps steps(program, limits, cuda::Device::open(devices[0]));
  for (const Shape& shape : shapes)
    run_step(steps, step_of(shape, program.cache.whole), shape, mode == "--time");
}

}  // namespace

int main(int count, char** arguments) { return run_command(count, arguments, run); }
