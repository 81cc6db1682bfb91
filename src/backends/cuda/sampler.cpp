#include "backends/cuda/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "backends/cuda/kernels/gemm.h"
#include "base/current_error.h"

namespace sluice::cuda {
namespace {

constexpr int kStaticSharedBytes = 2048;
constexpr float kGreedyBelow = 1e-5F;  // as in the host's Sampler

int shared_bytes_for(int vocab_size) { return ceil_div(vocab_size, kLogitRun) * kSharedBytesPerRun; }

// Sorts the edits from `first` on. False if a token occurs twice among them, which threads would race on.
bool are_distinct(std::vector<LogitEdit>& edits, size_t first) {
  const std::span<LogitEdit> some = std::span(edits).subspan(first);
  std::ranges::sort(some, {}, &LogitEdit::token);
  return std::ranges::adjacent_find(some, {}, &LogitEdit::token) == some.end();
}

bool add_edits(const SampleRow& row, SampleTask& task, std::vector<LogitEdit>& edits) {
  const SamplingParams& params = *row.params;
  task.first_edit = static_cast<int>(edits.size());
  for (const auto& [token, bias] : params.logit_bias) edits.push_back({token, bias});
  task.biases = static_cast<int>(params.logit_bias.size());
  if (!are_distinct(edits, task.first_edit)) return false;

  for (const auto& [token, count] : row.history->counts())
    edits.push_back({token, static_cast<float>(count)});
  task.penalties = static_cast<int>(row.history->counts().size());
  task.repetition_penalty = params.repetition_penalty.value_or(1);
  task.frequency_penalty = params.frequency_penalty.value_or(0);
  task.presence_penalty = params.presence_penalty.value_or(0);

  if (row.history->generated() < params.min_tokens) {
    std::vector<Token> banned = params.stop_token_ids;
    std::ranges::sort(banned);
    banned.erase(std::ranges::unique(banned).begin(), banned.end());
    for (const Token token : banned) edits.push_back({token});
    task.bans = static_cast<int>(banned.size());
  }
  return std::all_of(edits.begin() + task.first_edit, edits.end(),
                     [&](const LogitEdit& edit) { return edit.token >= 0 && edit.token < task.vocab_size; });
}

void set_draw(const SampleRow& row, SampleTask& task) {
  const SamplingParams& params = *row.params;
  const int top_k = params.top_k.value_or(0);
  task.temperature = params.temperature.value_or(1);
  task.greedy = task.temperature < kGreedyBelow || top_k == 1;
  task.top_k = top_k > 0 && top_k < task.vocab_size ? top_k : 0;
  task.top_p = params.top_p.value_or(1);
  task.min_p_gap = task.temperature * std::log(params.min_p.value_or(0));
  task.position = row.position;
  task.seed = params.seed.value_or(0);
}

Sample sample_of(const SampleTask& task, const SampleResult& result) {
  if (!result.is_valid) return {.error = std::string(kNonFiniteLogits)};
  Sample sample{.token = result.token};
  if (task.logprobs < 0) return sample;
  const double log_total = result.highest + std::log(result.total);
  const auto logprob = [&](float logit) { return static_cast<float>(logit - log_total); };
  PositionLogprobs& logprobs = sample.logprobs.emplace();
  logprobs.chosen = {result.token, logprob(result.logit), result.rank};
  for (int i = 0; i < result.alternatives; ++i)
    logprobs.top.push_back({result.top_tokens[i], logprob(result.top_logits[i]), i + 1});
  return sample;
}

}  // namespace

Address DeviceLogits::row(int index) const {
  if (index < 0 || index >= rows)
    throw std::out_of_range("the step has no logits for row " + std::to_string(index));
  return address + index * stride;
}

bool SampleBatch::add(const SampleRow& row, const DeviceLogits& logits) {
  using enum SampleRow::Mode;
  const SamplingParams& params = *row.params;
  SampleTask task{.logits = pointer<float>(logits.row(row.row)),
                  .vocab_size = row.mode == kDraft ? std::min(row.vocab_size, logits.width) : logits.width};
  if (row.mode == kScore) {
    task.token = row.token;
    task.logprobs = params.prompt_logprobs.value_or(0);
    if (row.token < 0 || row.token >= logits.width) return false;
  } else {
    set_draw(row, task);
  }
  if (row.mode == kSample) task.logprobs = params.logprobs.value_or(-1);
  const bool is_raw = params.logprobs_mode.value_or(LogprobsMode::kRawLogprobs) == LogprobsMode::kRawLogprobs;
  if (task.logprobs >= 0 && (!is_raw || params.return_sampling_mask || !row.listed.empty())) return false;
  if (task.logprobs > kMaxDeviceLogprobs ||
      shared_bytes_for(logits.width) + kStaticSharedBytes > kMaxSharedBytes)
    return false;

  if (row.mode == kSample) {
    if (row.logits_processor || !params.logprob_token_ids.empty()) return false;
    if (!add_edits(row, task, edits)) {
      edits.resize(task.first_edit);
      return false;
    }
    task.first_mask_word = static_cast<int>(masks.size());
    task.mask_words = static_cast<int>(row.grammar_bitmask.size());
    masks.insert(masks.end(), row.grammar_bitmask.begin(), row.grammar_bitmask.end());
  }
  tasks.push_back(task);
  return true;
}

void SampleBatch::clear() {
  tasks.clear();
  edits.clear();
  masks.clear();
}

DeviceSampler::DeviceSampler(std::shared_ptr<ThreadPool> pool)
    : pool_(std::move(pool)), host_samplers_(pool_->size()) {}

void DeviceSampler::start(const Stream& stream, const DeviceLogits& logits, std::span<const SampleRow> rows) {
  std::vector<size_t> on_host;
  on_device_.clear();
  batch_.clear();
  output_.assign(rows.size(), {});
  for (size_t i = 0; i < rows.size(); ++i) (batch_.add(rows[i], logits) ? on_device_ : on_host).push_back(i);
  launch(stream, logits.width);
  if (on_host.empty()) return;

  const size_t width = logits.width;
  std::vector<float> copies(on_host.size() * width);
  const auto copy_of = [&](size_t index) { return std::span(copies).subspan(index * width, width); };
  for (size_t i = 0; i < on_host.size(); ++i)
    stream.download(std::as_writable_bytes(copy_of(i)), logits.row(rows[on_host[i]].row));
  pool_->run_each(static_cast<int>(on_host.size()), [&](int index, int worker) {
    try {
      output_[on_host[index]] = host_samplers_[worker].sample(copy_of(index), rows[on_host[index]]);
    } catch (...) {
      output_[on_host[index]].error = current_error();
    }
  });
}

StepOutput DeviceSampler::finish() {
  staging_.wait();
  const auto* results = reinterpret_cast<const SampleResult*>(staging_.host().data() + results_offset_);
  for (size_t task = 0; task < on_device_.size(); ++task)
    output_[on_device_[task]] = sample_of(batch_.tasks[task], results[task]);
  return output_;
}

// With no task too, `finish` waits for the pass before.
void DeviceSampler::launch(const Stream& stream, int vocab_size) {
  const size_t count = batch_.tasks.size();
  const std::array parts = {std::as_bytes(std::span(batch_.tasks)), std::as_bytes(std::span(batch_.edits)),
                            std::as_bytes(std::span(batch_.masks))};
  std::array<size_t, 4> starts{};
  for (size_t i = 0; i < parts.size(); ++i) starts[i + 1] = round_up(starts[i] + parts[i].size(), 16);
  const size_t result_bytes = count * sizeof(SampleResult);
  results_offset_ = starts[3];
  staging_.reserve(stream, results_offset_ + result_bytes);
  for (size_t i = 0; i < parts.size(); ++i) std::ranges::copy(parts[i], staging_.host().begin() + starts[i]);

  static const Kernel kernel{"sampling", "sample"};
  const Address base = staging_.address();
  const SampleParams params{pointer<SampleTask>(base), pointer<LogitEdit>(base + starts[1]),
                            pointer<uint32_t>(base + starts[2]), pointer<SampleResult>(results())};
  // A thread takes a run of logits at a time.
  const int threads = std::min(kSampleThreads, round_up(ceil_div(vocab_size, kLogitRun), kWarpSize));
  if (count > 0) {
    staging_.upload(stream, results_offset_);
    stream.launch({kernel, {static_cast<int>(count), 1, 1}, threads, shared_bytes_for(vocab_size), &params});
  }
  staging_.download(stream, results_offset_, result_bytes);
}

}  // namespace sluice::cuda
