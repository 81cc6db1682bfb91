#include "client/bench.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <random>
#include <thread>

#include "client/bench_report.h"
#include "client/connection.h"

namespace sluice::client {
namespace {

namespace json = boost::json;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Counts come from the server's usage. Without it, they are what was sent and the number of chunks.
Measurement measure(const Connection& connection, const json::object& body, int64_t input_tokens) {
  const bool is_chat = body.contains("messages");
  Measurement result{.input_tokens = input_tokens};
  std::optional<int64_t> output_tokens;
  const Clock::time_point start = Clock::now();
  const auto take = [&](const json::value& event) {
    const bool is_empty = text_at(event, is_chat ? "/choices/0/delta/content" : "/choices/0/text").empty();
    const bool only_opens = is_empty && has(event, "/choices/0/delta/role");
    const bool only_closes = is_empty && has(event, "/choices/0/finish_reason");
    if (has(event, "/choices/0") && !only_opens && (!only_closes || result.chunk_seconds.empty())) {
      result.chunk_seconds.push_back(seconds_since(start));
    }
    if (!has(event, "/usage")) return;
    output_tokens = count_at(event, "/usage/completion_tokens");
    result.input_tokens = count_at(event, "/usage/prompt_tokens").value_or(input_tokens);
    result.cached_tokens = count_at(event, "/usage/prompt_tokens_details/cached_tokens").value_or(0);
  };
  try {
    connection.stream(is_chat ? "/chat/completions" : "/completions", body, take);
    if (result.chunk_seconds.empty()) result.error = "the server sent no token";
  } catch (const std::runtime_error& error) {
    result.error = error.what();
  }
  result.seconds = seconds_since(start);
  result.output_tokens = output_tokens.value_or(std::ssize(result.chunk_seconds));
  return result;
}

json::object body_of(const SampleRequest& request, const std::string& model, const BenchOptions& options) {
  json::object body{{"model", model},   {"max_tokens", request.output_tokens},
                    {"temperature", 0}, {"ignore_eos", true},
                    {"stream", true},   {"stream_options", json::object{{"include_usage", true}}}};
  if (options.chat) {
    body["messages"].emplace_array().push_back(json::object{{"role", "user"}, {"content", request.prompt}});
  } else {
    body["prompt"] = request.prompt;
  }
  for (const auto& field : options.extra_body) body[field.key()] = field.value();
  return body;
}

// When each request is due, in seconds. Gaps have a gamma distribution, which at a burstiness of 1 is
// Poisson's.
std::vector<double> arrival_times(size_t count, const BenchOptions& options) {
  std::vector<double> times(count);
  if (options.request_rate == 0) return times;
  std::mt19937_64 random(options.dataset.seed);
  std::gamma_distribution<double> gap(options.burstiness, 1 / (options.request_rate * options.burstiness));
  for (size_t i = 1; i < count; ++i) times[i] = times[i - 1] + gap(random);
  return times;
}

}  // namespace

int run_bench(const BenchOptions& options, std::ostream& out, json::object* report) {
  if (options.dataset.num_prompts < 1)
    throw std::runtime_error("--num-prompts must be at least 1, not " +
                             std::to_string(options.dataset.num_prompts));
  const Connection connection(options.base_url, options.api_key);
  const std::string model = connection.choose_model(options.model);
  // Warm-ups have prompts of their own, so that they put none of the measured ones in the prefix cache.
  DatasetOptions dataset = options.dataset;
  dataset.num_prompts += options.num_warmups;
  std::vector<SampleRequest> requests = sample_requests(
      dataset, [&](std::string_view text) { return connection.tokenize(model, text); }, options.chat);
  const auto send = [&](const SampleRequest& request) {
    return measure(connection, body_of(request, model, options), request.input_tokens);
  };
  for (int i = 0; i < options.num_warmups && requests.size() > 1; ++i) {
    const Measurement warmup = send(requests.front());
    if (!warmup.error.empty()) throw std::runtime_error(warmup.error);
    requests.erase(requests.begin());
  }

  const std::vector<double> due = arrival_times(requests.size(), options);
  std::vector<Measurement> results(requests.size());
  std::atomic<size_t> next = 0;
  const Clock::time_point start = Clock::now();
  const auto work = [&] {
    for (size_t i = next++; i < requests.size(); i = next++) {
      std::this_thread::sleep_until(start + std::chrono::duration<double>(due[i]));
      results[i] = send(requests[i]);
    }
  };
  {
    // They sleep in poll(), so they leave the cores to a server on the same machine.
    std::vector<std::jthread> clients(options.max_concurrency > 0
                                          ? std::min<size_t>(options.max_concurrency, requests.size())
                                          : requests.size());
    for (std::jthread& client : clients) client = std::jthread(work);
  }
  const double duration = seconds_since(start);
  print_report(results, duration, options.json, out, options.percentiles);
  if (report != nullptr) {
    *report = report_json(results, duration, options.percentiles);
    (*report)["model_id"] = model;
  }
  return std::ranges::all_of(results, [](const Measurement& result) { return result.error.empty(); }) ? 0 : 1;
}

}  // namespace sluice::client
