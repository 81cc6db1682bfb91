#include "server/metrics.h"

#include <fmt/format.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <atomic>
#include <cmath>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <utility>

namespace sluice::server {
namespace {

using engine::Stats;
using llm::FinishedRequestStats;
using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;
using Counter = std::atomic<uint64_t>;

// The bucket boundaries are vLLM's, so that its dashboards' quantiles mean the same.
const std::vector<double> kFirstTokenSeconds = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                                0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                                20,    40,    80,   160,  640,  2560};
const std::vector<double> kTokenSeconds = {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                                           0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
const std::vector<double> kRequestSeconds = {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                                             30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
const std::vector<double> kTokenCounts = {1,    2,    5,    10,    20,    50,    100,    200,    500,
                                          1000, 2000, 5000, 10000, 20000, 50000, 100000, 200000, 500000};
const std::vector<double> kKvBlockSeconds = {0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5,  1,   2,
                                             5,     10,    20,    30,   60,   120,  300, 600, 1200, 1800};
const std::vector<double> kPreemptionCounts = {1, 2, 3, 4, 5, 10, 20};
const std::vector<double> kChoiceCounts = {1, 2, 5, 10, 20};

struct HistogramRow {
  const char* name;
  const char* help;
  const std::vector<double>& buckets;
  double (*of)(const FinishedRequestStats&);  // null for those that are observed as things happen
};

enum { kFirstTokenRow, kInterTokenRow };

using Report = const FinishedRequestStats&;
const std::vector<HistogramRow> kHistograms = {
    {"vllm:time_to_first_token_seconds", "From arrival to the first token.", kFirstTokenSeconds, nullptr},
    {"vllm:inter_token_latency_seconds", "Between one token and the next.", kTokenSeconds, nullptr},
    {"vllm:request_time_per_output_token_seconds", "A request's mean time between tokens.", kTokenSeconds,
     [](Report r) { return r.decode / std::max(r.output_tokens - 1, 1); }},
    {"vllm:e2e_request_latency_seconds", "From arrival to the end.", kRequestSeconds,
     [](Report r) { return r.queued + r.prefill + r.decode; }},
    {"vllm:request_queue_time_seconds", "From arrival to the start of work.", kRequestSeconds,
     [](Report r) { return r.queued; }},
    {"vllm:request_inference_time_seconds", "From the start of work to the end.", kRequestSeconds,
     [](Report r) { return r.prefill + r.decode; }},
    {"vllm:request_prefill_time_seconds", "From the start of work to the first token.", kRequestSeconds,
     [](Report r) { return r.prefill; }},
    {"vllm:request_decode_time_seconds", "From the first token to the end.", kRequestSeconds,
     [](Report r) { return r.decode; }},
    {"vllm:request_prompt_tokens", "Tokens in a prompt.", kTokenCounts,
     [](Report r) -> double { return r.prompt_tokens; }},
    {"vllm:request_prefill_kv_computed_tokens", "Prompt tokens that were not in the cache.", kTokenCounts,
     [](Report r) -> double { return r.prompt_tokens - r.cached_tokens; }},
    {"vllm:request_generation_tokens", "Tokens in a reply.", kTokenCounts,
     [](Report r) -> double { return r.output_tokens; }},
    {"vllm:request_max_num_generation_tokens", "Tokens in a reply, counted for each choice.", kTokenCounts,
     [](Report r) -> double { return r.output_tokens; }},
    {"vllm:request_params_max_tokens", "The limit on a reply's length.", kTokenCounts,
     [](Report r) -> double { return r.max_tokens; }},
    {"vllm:request_params_n", "Choices asked for.", kChoiceCounts, [](Report r) -> double { return r.n; }},
    {"vllm:request_num_preemptions", "How often a sequence was preempted.", kPreemptionCounts,
     [](Report r) -> double { return r.preemptions; }},
};

// In the order of KvBlockTime.
const std::vector<HistogramRow> kKvBlockHistograms = {
    {"vllm:kv_block_lifetime_seconds", "From a block's caching to its eviction.", kKvBlockSeconds, nullptr},
    {"vllm:kv_block_idle_before_evict_seconds", "From its last use to its eviction.", kKvBlockSeconds,
     nullptr},
    {"vllm:kv_block_reuse_gap_seconds", "From one use of it to the next.", kKvBlockSeconds, nullptr},
};

// In the order of FinishReason and of ReasoningCut. The first entry of each is not reported.
constexpr std::array kFinishLabels = {"", "stop", "length", "repetition", "abort", "error"};
constexpr std::array kCutLabels = {"", "budget", "loop", "room"};

}  // namespace

struct Metrics::Totals {
  Counter prompt_tokens = 0;
  Counter cached_tokens = 0;
  Counter computed_tokens = 0;
  Counter output_tokens = 0;
  Counter recovered_calls = 0;
  Counter rejections = 0;
  Counter corrupted = 0;
  std::array<Counter, kFinishLabels.size()> finished{};
  std::array<Counter, kCutLabels.size()> cuts{};
  std::deque<prometheus::Histogram> histograms;
  std::deque<prometheus::Histogram> kv_block_histograms;
  std::atomic<bool> has_kv_block_times = false;
  mutable std::mutex adapters_mutex;
  std::array<std::multiset<std::string>, 2> adapters;  // of each waiting sequence, and of each running one

  uint64_t summarized_prompt_tokens = 0;
  uint64_t summarized_output_tokens = 0;
};

namespace {

struct Sample {
  template <typename Number>
  Sample(const Number& number, Labels own = {})
      : value(static_cast<double>(number)), labels(std::move(own)) {}
  double value;
  Labels labels;
};

struct Family {
  const char* name;
  const char* help;
  std::vector<Sample> samples;
};

template <size_t kSize>
std::vector<Sample> by_label(const char* label, const std::array<const char*, kSize>& values,
                             const std::array<Counter, kSize>& counts) {
  std::vector<Sample> samples;
  for (size_t index = 1; index < kSize; ++index)
    samples.emplace_back(counts[index].load(), Labels{{label, values[index]}});
  return samples;
}

// A load balancer takes the sample with the latest time as its value.
std::vector<Sample> adapters_in_use(const Metrics::Totals& totals, int max_loras) {
  if (max_loras == 0) return {};
  const std::lock_guard lock(totals.adapters_mutex);
  const auto listed = [](const std::multiset<std::string>& names) {
    return fmt::format("{}", fmt::join(std::set(names.begin(), names.end()), ","));
  };
  return {Sample(llm::seconds(std::chrono::system_clock::now().time_since_epoch()),
                 {{"max_lora", std::to_string(max_loras)},
                  {"waiting_lora_adapters", listed(totals.adapters[0])},
                  {"running_lora_adapters", listed(totals.adapters[1])}})};
}

// vLLM's buckets are 1, and the powers of two from 8 to 16384.
prometheus::ClientMetric step_sizes(const Stats& stats) {
  prometheus::ClientMetric metric;
  prometheus::ClientMetric::Histogram& histogram = metric.histogram;
  histogram.sample_sum = static_cast<double>(stats.step_tokens);
  for (size_t power = 0; power < stats.steps_by_size.size(); ++power) {
    histogram.sample_count += stats.steps_by_size[power];
    if (power == 0 || (power >= 3 && power <= 14))
      histogram.bucket.push_back({histogram.sample_count, static_cast<double>(1 << power)});
  }
  histogram.bucket.push_back({histogram.sample_count, INFINITY});
  return metric;
}

// Names that end in "_total" are counters, and the others gauges.
std::vector<Family> families(const Stats& stats, const Metrics::Totals& totals, const CacheInfo& cache) {
  std::vector<Sample> accepted;
  accepted.reserve(stats.speculation.accepted_per_position.size());
  for (const uint64_t count : stats.speculation.accepted_per_position) {
    accepted.emplace_back(count, Labels{{"position", std::to_string(accepted.size())}});
  }
  const uint64_t memory_hits = stats.prefix_cache_hits - stats.external_hits;
  const int64_t cache_tokens = int64_t{cache.blocks} * cache.block_size;
  const double concurrency = static_cast<double>(cache_tokens) / std::max(cache.max_model_len, 1);
  const Labels cache_labels = {{"block_size", std::to_string(cache.block_size)},
                               {"num_gpu_blocks", std::to_string(cache.blocks)},
                               {"kv_cache_size_tokens", std::to_string(cache_tokens)},
                               {"kv_cache_max_concurrency", fmt::format("{:.2f}", concurrency)},
                               {"cache_dtype", cache.dtype},
                               {"enable_prefix_caching", cache.prefix_caching ? "True" : "False"}};
  return {
      {"vllm:num_requests_running", "Sequences in the running batch.", {stats.running}},
      {"vllm:num_requests_waiting", "Sequences in the queue.", {stats.waiting}},
      {"vllm:num_requests_waiting_by_reason",
       "Those that wait for room, and for something else.",
       {Sample(stats.waiting - stats.deferred, {{"reason", "capacity"}}),
        Sample(stats.deferred, {{"reason", "deferred"}})}},
      {"vllm:admission_rejections_total",
       "Requests that found the queue full.",
       {Sample(totals.rejections.load(), {{"reason", "max_num_queued_reqs"}})}},
      {"vllm:corrupted_requests_total", "Sequences whose logits were not finite.", {totals.corrupted.load()}},
      {"vllm:engine_sleep_state",
       "Whether the engine is awake, or asleep at level 1 or at level 2.",
       {Sample(!stats.paused, {{"sleep_state", "awake"}}),
        Sample(cache.sleep_level == 1, {{"sleep_state", "weights_offloaded"}}),
        Sample(cache.sleep_level == 2, {{"sleep_state", "discard_all"}})}},
      {"vllm:lora_requests_info", "The adapters in use, as labels.",
       adapters_in_use(totals, cache.max_loras)},
      {"vllm:mm_cache_queries_total", "Images looked up in their cache.", {cache.image_queries}},
      {"vllm:mm_cache_hits_total", "Images found there.", {cache.image_hits}},
      {"vllm:kv_cache_usage_perc",
       "The share of the KV cache that running sequences hold, 0 to 1.",
       {stats.cache_usage}},
      {"vllm:cache_config_info", "The cache's settings, as labels.", {Sample(1, cache_labels)}},
      {"vllm:prefix_cache_queries_total",
       "Tokens looked up in the prefix cache.",
       {stats.prefix_cache_queries}},
      {"vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.", {stats.prefix_cache_hits}},
      {"vllm:external_prefix_cache_queries_total",
       "Tokens looked up in the disk cache.",
       {stats.external_queries}},
      {"vllm:external_prefix_cache_hits_total", "Tokens found there.", {stats.external_hits}},
      {"vllm:prompt_tokens_cached_by_source_total",
       "Tokens found in the prefix cache, by where they were.",
       {Sample(memory_hits, {{"source", "device"}}), Sample(stats.external_hits, {{"source", "disk"}})}},
      {"vllm:prompt_tokens_by_source_total",
       "Prompt tokens, by where their keys and values came from.",
       {Sample(totals.computed_tokens.load(), {{"source", "local_compute"}}),
        Sample(memory_hits, {{"source", "local_cache_hit"}}),
        Sample(stats.external_hits, {{"source", "external_kv_transfer"}})}},
      {"vllm:num_requests_kv_fetch_by_stage",
       "Sequences whose prefix is being read from the disk.",
       {Sample(stats.loading, {{"stage", "in_progress"}})}},
      {"vllm:num_preemptions_total",
       "Sequences put back in the queue for lack of cache.",
       {stats.preemptions}},
      {"vllm:prompt_tokens_total", "Prompt tokens, cached ones included.", {totals.prompt_tokens.load()}},
      {"vllm:prompt_tokens_cached_total",
       "Prompt tokens that came from the cache.",
       {totals.cached_tokens.load()}},
      {"vllm:generation_tokens_total", "Tokens generated.", {totals.output_tokens.load()}},
      {"vllm:request_success_total", "Sequences that ended.",
       by_label("finished_reason", kFinishLabels, totals.finished)},
      {"vllm:spec_decode_num_drafts_total", "Drafts proposed.", {stats.speculation.drafts}},
      {"vllm:spec_decode_num_draft_tokens_total", "Tokens in drafts.", {stats.speculation.draft_tokens}},
      {"vllm:spec_decode_num_accepted_tokens_total",
       "Draft tokens accepted.",
       {stats.speculation.accepted_tokens}},
      {"vllm:spec_decode_num_accepted_tokens_per_pos_total", "Draft tokens accepted, by position.",
       std::move(accepted)},
      {"sluice:engine_steps_total", "Batches run.", {stats.steps}},
      {"sluice:prompt_tokens_computed_total",
       "Prompt tokens computed, counted at each step.",
       {stats.prefill_tokens}},
      {"sluice:prompt_tokens_pending",
       "Prompt tokens that running sequences have yet to compute.",
       {stats.prefill_tokens_pending}},
      {"sluice:tool_calls_recovered_total",
       "Calls read from a near miss of the model's form.",
       {totals.recovered_calls.load()}},
      {"sluice:reasoning_closed_total", "Reasoning blocks that the server closed.",
       by_label("cause", kCutLabels, totals.cuts)},
  };
}

}  // namespace

Metrics::Metrics(std::string model_name)
    : model_name_(std::move(model_name)), totals_(std::make_unique<Totals>()) {
  for (const HistogramRow& row : kHistograms) totals_->histograms.emplace_back(row.buckets);
  for (const HistogramRow& row : kKvBlockHistograms) totals_->kv_block_histograms.emplace_back(row.buckets);
}

Metrics::~Metrics() = default;

void Metrics::on_prompt(int tokens, int cached_tokens) {
  totals_->prompt_tokens += tokens;
  totals_->cached_tokens += cached_tokens;
  totals_->computed_tokens += tokens - cached_tokens;
}

void Metrics::on_token(double seconds, bool first) {
  ++totals_->output_tokens;
  totals_->histograms[first ? kFirstTokenRow : kInterTokenRow].Observe(seconds);
}

void Metrics::on_rejection() { ++totals_->rejections; }

void Metrics::enable_kv_block_times() { totals_->has_kv_block_times = true; }

void Metrics::on_kv_block_time(llm::KvBlockTime kind, double seconds) {
  totals_->kv_block_histograms[static_cast<size_t>(kind)].Observe(seconds);
}

std::shared_ptr<void> Metrics::track_adapter(const std::string& name, bool running) {
  const std::lock_guard lock(totals_->adapters_mutex);
  std::multiset<std::string>& names = totals_->adapters[running ? 1 : 0];
  return {totals_.get(), [&names, entry = names.insert(name)](Totals* totals) {
            const std::lock_guard erasing(totals->adapters_mutex);
            names.erase(entry);
          }};
}

void Metrics::on_finish(const FinishedRequestStats& report) {
  // A stop and a stop with calls share a label, and so one counter.
  ++totals_->finished[std::max<size_t>(static_cast<size_t>(report.finished.reason), 1)];
  ++totals_->cuts[static_cast<size_t>(report.finished.reasoning_cut)];
  totals_->corrupted += report.is_corrupted ? 1 : 0;
  totals_->recovered_calls += report.finished.recovered_calls;
  for (size_t row = 0; row < kHistograms.size(); ++row) {
    if (kHistograms[row].of != nullptr) totals_->histograms[row].Observe(kHistograms[row].of(report));
  }
}

std::vector<prometheus::MetricFamily> Metrics::collect(const Stats& stats, const CacheInfo& cache) const {
  const Labels common = {{"engine", "0"}, {"model_name", model_name_}};
  std::vector<prometheus::MetricFamily> collected;
  for (const Family& family : families(stats, *totals_, cache)) {
    const bool counter = std::string_view(family.name).ends_with("_total");
    collected.push_back({family.name, family.help, counter ? MetricType::Counter : MetricType::Gauge});
    for (const Sample& sample : family.samples) {
      prometheus::ClientMetric& metric = collected.back().metric.emplace_back();
      metric.label = common;
      metric.label.insert(metric.label.end(), sample.labels.begin(), sample.labels.end());
      metric.counter.value = metric.gauge.value = sample.value;
    }
  }
  const auto collect = [&](const std::vector<HistogramRow>& rows, const auto& histograms) {
    for (size_t row = 0; row < rows.size(); ++row) {
      prometheus::ClientMetric metric = histograms[row].Collect();
      metric.label = common;
      collected.push_back({rows[row].name, rows[row].help, MetricType::Histogram, {std::move(metric)}});
    }
  };
  collect(kHistograms, totals_->histograms);
  if (totals_->has_kv_block_times) collect(kKvBlockHistograms, totals_->kv_block_histograms);
  collected.push_back(
      {"vllm:iteration_tokens_total", "Tokens in a step.", MetricType::Histogram, {step_sizes(stats)}});
  collected.back().metric.front().label = common;
  return collected;
}

std::string Metrics::scrape(const Stats& stats, const CacheInfo& cache) const {
  return prometheus::TextSerializer().Serialize(collect(stats, cache));
}

std::string Metrics::summary(const Stats& stats, double seconds) {
  const auto rate = [&](uint64_t total, uint64_t& summarized) {
    return static_cast<double>(total - std::exchange(summarized, total)) / seconds;
  };
  const double prompt = rate(totals_->computed_tokens, totals_->summarized_prompt_tokens);
  const double output = rate(totals_->output_tokens, totals_->summarized_output_tokens);
  if (prompt == 0 && output == 0 && stats.running + stats.waiting == 0) return {};
  return fmt::format(
      "prompt {:.1f} tokens/s, generation {:.1f} tokens/s, running {}, waiting {}, KV cache usage {:.1f}%, "
      "prefix cache hit "
      "rate {:.1f}%",
      prompt, output, stats.running, stats.waiting, 100 * stats.cache_usage,
      100 * static_cast<double>(stats.prefix_cache_hits) /
          static_cast<double>(std::max<uint64_t>(stats.prefix_cache_queries, 1)));
}

}  // namespace sluice::server
