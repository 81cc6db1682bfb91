#include "backends/cuda/self_check.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

#include "backends/cpu/backend.h"
#include "backends/cuda/driver.h"
#include "backends/cuda/probes.h"
#include "base/current_error.h"
#include "base/log.h"
#include "executor/sampler.h"

namespace sluice::cuda {
namespace {

namespace fs = std::filesystem;

// Of a row's length. Rounding to bf16 gives about 0.004, and one wrong number among a hundred about 0.1.
constexpr double kLargestError = 0.025;

struct Findings {
  std::mutex mutex;
  bool always_check = false;
  std::map<int, KernelReport> reports;  // by ordinal, like the next
  std::map<int, std::set<std::string>> good_kernels;
  std::set<std::pair<int, std::string>> good_probes;
};

Findings& findings() {
  static Findings of_process;
  return of_process;
}

std::string hash_of(std::string_view text) { return std::to_string(std::hash<std::string_view>()(text)); }

// It has a line for each probe that has passed. Empty if the user has no home.
fs::path record_file(const DeviceInfo& device) {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  const bool has_cache = cache != nullptr && *cache != 0;
  if (!has_cache && home == nullptr) return {};
  return (has_cache ? fs::path(cache) : fs::path(home) / ".cache") / "sluice" / "cuda-checks" /
         hash_of(device.name + device.description + driver().identity + build_id());
}

// One sequence, whose tokens count from 0, with logits for all its rows.
class ProbeRun {
 public:
  template <typename Compile>
  ProbeRun(int length, Compile compile) : blocks_(length / kBlockTokens + 1) {
    std::iota(blocks_.rbegin(), blocks_.rend(), 0);
    runner_ = compile(Limits{length, 1, length, length, {static_cast<int>(blocks_.size())}, 1});
  }

  StepId forward(int rows, int draft_rows = 0, std::vector<SampledToken> sampled = {}) {
    StepInput input{std::vector<Token>(rows),
                    {{0, rows, position_, {blocks_}}},
                    std::vector<int>(rows),
                    std::move(sampled)};
    std::iota(input.tokens.begin(), input.tokens.end(), position_);
    std::iota(input.logit_rows.begin(), input.logit_rows.end(), 0);
    input.sequences.front().draft_rows = draft_rows;
    position_ += rows;
    return runner_->forward(std::move(input));
  }

  // With recurrent ops, the last rows are an accepted draft, so that the next step checks their rollback too.
  std::span<const float> step(int rows) {
    const std::array drafts = {runner_->cache_layout().state_bytes > 0 ? std::min(rows - 1, 2) : 0};
    const StepId id = forward(rows, drafts[0]);
    if (drafts[0] > 0) runner_->accept_drafts(drafts);
    return runner_->read_output(id, kMainOutput);
  }
  ModelRunner& runner() const { return *runner_; }
  void restart() { position_ = 0; }

 private:
  std::vector<BlockId> blocks_;
  std::unique_ptr<ModelRunner> runner_;
  int position_ = 0;
};

// A row that the CPU does not get finite comes of the model's own numbers, and shows nothing about a kernel.
bool rows_agree(std::span<const float> found, std::span<const float> expected, size_t width) {
  for (size_t first = 0; first < expected.size(); first += width) {
    double error = 0;
    double size = 1e-12;
    for (size_t i = first; i < first + width; ++i) {
      error += std::pow(static_cast<double>(found[i]) - expected[i], 2);
      size += std::pow(static_cast<double>(expected[i]), 2);
    }
    if (std::isfinite(size) && !(error <= kLargestError * kLargestError * size)) return false;
  }
  return true;
}

class Checker {
 public:
  Checker(const RunnerOptions& options, std::set<std::string>& good_kernels)
      : options_(options), good_(good_kernels) {
    options_.precision.quantization_bits = 0;
    options_.survives_faults = true;
    options_.on_launch = [this](const Kernel& kernel) { launched_.insert(kernel.name); };
  }

  bool agrees(const Probe& probe) {
    const Graph graph = probe.graph();
    const int length = std::accumulate(probe.steps.begin(), probe.steps.end(), 0);
    ProbeRun found(length, [&](const Limits& limits) { return make_model_runner(graph, limits, options_); });
    const cpu::CpuBackend cpu({.float32 = true}, options_.pool);
    ProbeRun expected(length, [&](const Limits& limits) { return cpu.compile(graph, limits); });
    return std::ranges::all_of(probe.steps, [&](int rows) {
      return judge(
          [&] { return rows_agree(found.step(rows), expected.step(rows), graph.nodes().back().width); });
    });
  }

  // Greedy, from all tokens, and with top-k and top-p.
  bool samples_as_the_host() {
    constexpr int kVocabulary = 3000;
    Graph graph;
    graph.add(op::Scale{100}, {graph.add(op::Embed{random_matrix(3, kVocabulary, {})})});
    ProbeRun run(3, [&](const Limits& limits) { return make_model_runner(graph, limits, options_); });
    const StepId step = run.forward(3);
    const std::span<const float> logits = run.runner().read_output(step, kMainOutput);
    const std::array<SamplingParams, 3> params = {{{.temperature = 0, .logprobs = 2},
                                                   {.seed = 1, .logprobs = 2},
                                                   {.top_k = 50, .top_p = 0.5F, .logprobs = 2}}};
    const TokenHistory history({}, {});
    return judge([&] {
      for (int row = 0; row < 3; ++row) {
        const SampleRow request{.row = row, .position = row, .params = &params[row], .history = &history};
        std::vector<float> copy(&logits[row * kVocabulary], &logits[row * kVocabulary] + kVocabulary);
        const Sample expected = Sampler().sample(copy, request);
        const Sample found = run.runner().sample(step, {&request, 1}).get().front();
        if (found.token != expected.token || !found.logprobs ||
            !(std::abs(found.logprobs->chosen.logprob - expected.logprobs->chosen.logprob) < 1e-4F))
          return false;
      }
      return true;
    });
  }

  // The logits of token `t` choose `t + 1`, so a step that is given the last sample must choose the one
  // after.
  bool passes_samples_on() {
    Graph graph;
    graph.add(op::Embed{float_matrix(3, 3, {0, 1, 0, 0, 0, 1, 1, 0, 0})});
    ProbeRun run(3, [&](const Limits& limits) { return make_model_runner(graph, limits, options_); });
    run.runner().enable_async();
    const SamplingParams greedy{.temperature = 0};
    const TokenHistory history({}, {});
    const SampleRow row{.params = &greedy, .history = &history};
    return judge([&] {
      std::future<StepOutput> first = run.runner().sample(run.forward(1), {&row, 1});
      run.restart();
      const StepId second = run.forward(1, 0, {{0, 0}});
      const Token token = first.get().front().token;
      return run.runner().sample(second, {&row, 1}).get().front().token == 2 && token == 1;
    });
  }

  // Of the step that failed: those that have passed no other, or else all.
  std::string suspects() const {
    std::string names;
    const bool all_are_good = std::ranges::includes(good_, launched_);
    for (const std::string& name : launched_) {
      if (all_are_good || !good_.contains(name)) names += (names.empty() ? "" : " or ") + name;
    }
    return names;
  }

 private:
  // A graph's replay reports no launches, and then has those of the step before.
  template <typename Step>
  bool judge(Step step) {
    const std::set<std::string> before = std::exchange(launched_, {});
    const bool passes = step();
    if (launched_.empty()) launched_ = before;
    if (passes) good_.insert(launched_.begin(), launched_.end());
    return passes;
  }

  RunnerOptions options_;
  std::set<std::string>& good_;
  std::set<std::string> launched_;
};

}  // namespace

const std::string& build_id() {
  static const std::string id = [] {
    std::string hashes;
    for (const Image& image : images()) hashes += hash_of(image.bytes);
    return hash_of(hashes);
  }();
  return id;
}

void check_kernels(const Graph& model, const RunnerOptions& options) {
  const DeviceInfo& device = options.devices.front()->info();
  Findings& all = findings();
  const std::lock_guard lock(all.mutex);
  const fs::path file = record_file(device);
  std::ifstream record(all.always_check ? fs::path() : file);
  for (std::string name; std::getline(record, name);) all.good_probes.emplace(device.ordinal, name);

  KernelReport& report = all.reports.try_emplace(device.ordinal, KernelReport{device}).first->second;
  Checker checker(options, all.good_kernels[device.ordinal]);
  std::string passed;
  const auto check_once = [&](const std::string& name, const auto& passes) {
    if (all.good_probes.contains({device.ordinal, name})) return;
    std::string fault = "does not give the CPU's results";
    try {
      if (passes()) fault.clear();
    } catch (...) {
      fault = "fails (" + current_error() + ")";
    }
    report.kernels = static_cast<int>(all.good_kernels[device.ordinal].size());
    if (!fault.empty()) {
      report.mismatch = "on " + device.name + " (" + device.description + "), the CUDA kernel " +
                        checker.suspects() + " " + fault + " for " + name.substr(0, name.find(' '));
      throw Unsupported(report.mismatch);
    }
    all.good_probes.emplace(device.ordinal, name);
    passed += name + "\n";
  };
  for (const Probe& probe : probes_for(model, options.precision))
    check_once(probe.name, [&] { return checker.agrees(probe); });
  check_once("sampling", [&] { return checker.samples_as_the_host(); });
  check_once("async scheduling", [&] { return checker.passes_samples_on(); });
  if (passed.empty()) return;

  log::info(device.name + ": " + std::to_string(report.kernels) + " kernels agree with the CPU");
  // If it cannot be written, the next start checks again.
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  std::ofstream(file, std::ios::app) << passed;
}

void always_check_kernels() {
  const std::lock_guard lock(findings().mutex);
  findings().always_check = true;
}

std::vector<KernelReport> kernel_reports() {
  const std::lock_guard lock(findings().mutex);
  std::vector<KernelReport> reports;
  for (const auto& [ordinal, report] : findings().reports) reports.push_back(report);
  return reports;
}

// The matrix grows until a step is long beside a launch, and far larger than any L2 cache.
double measure_bandwidth(const DeviceInfo& device) {
  constexpr int kColumns = 4096;
  constexpr size_t kMostBytes = size_t{512} << 20;
  constexpr double kLongSeconds = 5e-3;
  const RunnerOptions options{.devices = {Device::open(device)}, .pool = std::make_shared<ThreadPool>(1)};
  const size_t most_bytes = std::min(kMostBytes, options.devices.front()->free_bytes() / 2);
  for (int rows = 128;; rows *= 8) {
    Graph graph;
    graph.add(op::Linear{{random_matrix(rows, kColumns, {Encoding::Codes::kBF16})}},
              {graph.add(op::Embed{random_matrix(1, kColumns, {})})});
    ProbeRun run(1, [&](const Limits& limits) { return make_model_runner(graph, limits, options); });
    double seconds = INFINITY;
    for (int attempt = 0; attempt < 8; ++attempt) {
      const auto start = std::chrono::steady_clock::now();
      run.restart();
      run.forward(1);
      seconds =
          std::min(seconds, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    const size_t bytes = size_t{2} * rows * kColumns;
    if (seconds > kLongSeconds || 8 * bytes > most_bytes) return static_cast<double>(bytes) / seconds;
  }
}

}  // namespace sluice::cuda
