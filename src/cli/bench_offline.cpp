// `sluice bench throughput`, `latency` and `startup`, which load the model themselves.
#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <future>

#include "cli/bench_flags.h"
#include "cli/commands.h"
#include "cli/engine_args.h"
#include "cli/startup.h"
#include "client/bench_report.h"
#include "llm/loading/model_files.h"
#include "sluice/llm.h"

namespace sluice::cli {
namespace {

using enum FlagType;
using client::SampleRequest;

constexpr Flag kOutputJson{"--output-json", kText, "",
                           "Also writes the figures to this file, under vLLM's keys."};
constexpr Flag kChoices{"--n", kSize, "1", "Outputs for each prompt.", "1"};
constexpr Flag kDetokenize{"--disable-detokenize", kSwitch, "", "Outputs are always detokenized.", "",
                           FlagSupport::kIgnored};

template <typename Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Prints the mean and the percentiles, and gives the latter.
json::object summarise(std::string_view label, const std::vector<double>& seconds) {
  fmt::print("Avg {}: {:.4f} seconds\n", label, client::mean(seconds));
  json::object percentiles;
  for (const int percent : {10, 25, 50, 75, 90, 99}) {
    const double value = client::percentile(seconds, percent);
    fmt::print("{}% percentile {}: {:.4f} seconds\n", percent, label, value);
    percentiles[std::to_string(percent)] = value;
  }
  return percentiles;
}

EngineArgs read_engine_args(const Resolved& resolved) {
  log_settings(resolved);
  EngineArgs args = engine_args(resolved.settings);
  args.scheduler.max_num_queued_reqs = INT_MAX;
  return args;
}

std::vector<SampleRequest> sample(const LLM& llm, const client::DatasetOptions& dataset) {
  const auto tokenize = [&](std::string_view text) {
    const std::vector<int32_t> tokens = llm.tokenize(TextInput{std::string(text), false});
    return json::array(tokens.begin(), tokens.end());
  };
  return client::sample_requests(dataset, tokenize, false);
}

Input input_of(const SampleRequest& request) {
  if (request.prompt.is_string()) return TextInput{std::string(request.prompt.get_string())};
  std::vector<int32_t> tokens;
  for (const json::value& token : request.prompt.get_array()) tokens.push_back(token.to_number<int32_t>());
  return tokens;
}

// A reply that the context would cut short would be timed as less work than was asked for.
void check_fit(const LLM& llm, std::span<const SampleRequest> requests) {
  for (const SampleRequest& request : requests) {
    if (request.input_tokens + request.output_tokens <= llm.max_model_len()) continue;
    throw UsageError(fmt::format("a request has {} input and {} output tokens, but --max-model-len is {}",
                                 request.input_tokens, request.output_tokens, llm.max_model_len()));
  }
}

SamplingParams sampling_of(const SampleRequest& request) {
  return {.temperature = 1, .top_k = 0, .top_p = 1, .ignore_eos = true, .max_tokens = request.output_tokens};
}

struct TokenCounts {
  std::atomic<int64_t> input = 0;
  std::atomic<int64_t> output = 0;
};

// Each client waits for one request at a time.
void run_all(LLM& llm, std::span<const SampleRequest> requests, int n, size_t clients, TokenCounts& counts) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t at = next++; at < requests.size(); at = next++) {
      const std::vector<CompletionOutput> outputs = llm.generate(
          GenerateRequest{.inputs = {input_of(requests[at])}, .n = n, .sampling = sampling_of(requests[at])});
      counts.input += std::ssize(outputs.front().prompt_token_ids);
      for (const CompletionOutput& output : outputs) counts.output += std::ssize(output.token_ids);
    }
  };
  std::vector<std::future<void>> running(std::min(clients, requests.size()));
  for (std::future<void>& one : running) one = std::async(std::launch::async, work);
  for (std::future<void>& one : running) one.get();
}

int throughput(const Command& command, const Settings& command_line) {
  const Resolved resolved = resolve_serve_settings(command, command_line);
  const Settings& settings = resolved.settings;
  client::DatasetOptions dataset = dataset_options(settings, 1024);
  dataset.num_prompts += settings.integer("--num-warmups");
  const EngineArgs args = read_engine_args(resolved);
  LLM llm(args);
  const std::vector<SampleRequest> all = sample(llm, dataset);
  check_fit(llm, all);
  const size_t warmups = std::min<size_t>(settings.integer("--num-warmups"), all.size() - 1);
  const std::span<const SampleRequest> measured = std::span(all).subspan(warmups);
  // More than run at once, so that the engine never waits for a client.
  const size_t clients = size_t{2} * args.scheduler.max_num_seqs;
  TokenCounts unmeasured;
  run_all(llm, std::span(all).first(warmups), settings.integer("--n"), clients, unmeasured);
  TokenCounts tokens;
  const double seconds =
      seconds_for([&] { run_all(llm, measured, settings.integer("--n"), clients, tokens); });

  const int64_t total = tokens.input + tokens.output;
  const auto rate = [&](int64_t count) { return static_cast<double>(count) / seconds; };
  fmt::print("Throughput: {:.2f} requests/s, {:.2f} total tokens/s, {:.2f} output tokens/s\n",
             rate(std::ssize(measured)), rate(total), rate(tokens.output));
  fmt::print("Total num prompt tokens:  {}\nTotal num output tokens:  {}\n", tokens.input.load(),
             tokens.output.load());
  write_result(settings.text("--output-json"), {{"model_id", args.model.model},
                                                {"elapsed_time", seconds},
                                                {"num_requests", measured.size()},
                                                {"total_num_tokens", total},
                                                {"requests_per_second", rate(std::ssize(measured))},
                                                {"tokens_per_second", rate(total)}});
  return 0;
}

int latency(const Command& command, const Settings& command_line) {
  const Resolved resolved = resolve_serve_settings(command, command_line);
  const Settings& settings = resolved.settings;
  EngineArgs args = read_engine_args(resolved);
  // Every iteration has the same prompts.
  if (!settings.given("--enable-prefix-caching")) args.cache.enable_prefix_caching = false;
  LLM llm(args);
  const std::vector<SampleRequest> batch = sample(llm, {.num_prompts = settings.integer("--batch-size"),
                                                        .input_len = settings.integer("--input-len"),
                                                        .output_len = settings.integer("--output-len")});
  check_fit(llm, batch);
  GenerateRequest request{.n = settings.integer("--n"), .sampling = sampling_of(batch.front())};
  request.use_beam_search = settings.on("--use-beam-search");
  for (const SampleRequest& one : batch) request.inputs.push_back(input_of(one));
  for (int i = 0; i < settings.integer("--num-iters-warmup"); ++i) llm.generate(request);
  std::vector<double> seconds(settings.integer("--num-iters"));
  for (double& one : seconds) one = seconds_for([&] { llm.generate(request); });
  write_result(settings.text("--output-json"), {{"model_id", args.model.model},
                                                {"avg_latency", client::mean(seconds)},
                                                {"latencies", json::array(seconds.begin(), seconds.end())},
                                                {"percentiles", summarise("latency", seconds)}});
  return 0;
}

void drop_from_page_cache(const std::filesystem::path& model) {
  const auto drop = [](const std::filesystem::path& file) {
    const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return;
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
  };
  if (!std::filesystem::is_directory(model)) return drop(model);
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(model))
    drop(entry);
}

int startup(const Command& command, const Settings& command_line) {
  const Resolved resolved = resolve_serve_settings(command, command_line);
  const Settings& settings = resolved.settings;
  const EngineArgs args = read_engine_args(resolved);
  const auto start = [&] {
    std::optional<LLM> llm;
    return seconds_for([&] { llm.emplace(args); });
  };
  start();  // so that no download is timed
  json::object result;
  for (const std::string_view phase : {"cold", "warm"}) {
    for (int i = 0; phase == "warm" && i < settings.integer("--num-iters-warmup"); ++i) start();
    std::vector<double> seconds(settings.integer(fmt::format("--num-iters-{}", phase)));
    for (double& one : seconds) {
      if (phase == "cold")
        drop_from_page_cache(llm::locate(args.model.model, args.model.revision, false, args.model));
      one = start();
    }
    result[fmt::format("avg_{}_startup_time", phase)] = client::mean(seconds);
    result[fmt::format("{}_startup_times", phase)] = json::array(seconds.begin(), seconds.end());
    result[fmt::format("{}_startup_percentiles", phase)] =
        summarise(fmt::format("{} startup time", phase), seconds);
  }
  write_result(settings.text("--output-json"), result);
  return 0;
}

Command with_engine_flags(std::string_view name, std::string_view summary,
                          std::vector<FlagSection> sections) {
  for (FlagSection& section : serve_sections()) sections.push_back(std::move(section));
  return {name, summary, "--model", std::move(sections)};
}

}  // namespace

Subcommand bench_throughput_command() {
  const FlagSection own{"Benchmark",
                        {kChoices,
                         kOutputJson,
                         kDetokenize,
                         {"--backend", kText, "vllm", "Only this engine is measured.", "vllm sluice"},
                         {"--async-engine", kSwitch, "", "There is one engine.", "", FlagSupport::kIgnored}}};
  return {with_engine_flags("bench throughput", "Loads a model, and times it on a data set.",
                            {own, dataset_flags("1000")}),
          throughput};
}

Subcommand bench_latency_command() {
  const FlagSection own{"Benchmark",
                        {{"--input-len", kSize, "32", "Tokens in each prompt.", "1 10000000"},
                         {"--output-len", kSize, "128", "Tokens in each output.", "1 10000000"},
                         {"--batch-size", kSize, "8", "Prompts in the batch.", "1 10000000"},
                         kChoices,
                         {"--use-beam-search", kSwitch, "", "Searches with --n beams."},
                         {"--num-iters-warmup", kSize, "10", "Unmeasured runs that come first."},
                         {"--num-iters", kSize, "30", "Measured runs.", "1 10000000"},
                         kOutputJson,
                         kDetokenize}};
  return {with_engine_flags("bench latency", "Loads a model, and times one batch again and again.", {own}),
          latency};
}

Subcommand bench_startup_command() {
  const FlagSection own{
      "Benchmark",
      {{"--num-iters-cold", kSize, "3", "Loads after the model's files have left the page cache.", "1 10000"},
       {"--num-iters-warmup", kSize, "1", "Unmeasured loads that follow."},
       {"--num-iters-warm", kSize, "3", "Loads with the files in the page cache.", "1 10000"},
       kOutputJson}};
  return {with_engine_flags("bench startup", "Times the loading of a model.", {own}), startup};
}

}  // namespace sluice::cli
