#include "client/bench.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <random>
#include <sstream>
#include <thread>

#include "client/bench_report.h"
#include "client/connection.h"

namespace sluice::client {
namespace {

namespace json = boost::json;
using Clock = std::chrono::steady_clock;

// Each is one token in the usual vocabularies.
constexpr std::string_view kWords =
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work government number night point "
    "home water room mother area money story fact month lot right study book eye job word business issue "
    "side kind head house service friend father power hour game line end member law car city name team "
    "minute idea body back parent face level office door health person art war history party result change "
    "morning reason girl moment air teacher force good new first last long great little own other old big "
    "high small large next early young few public bad same able say get make go know take see come think "
    "look want give use find tell ask seem feel try leave call the of and to in for on with at by from";

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Random prompts: as token ids, whose count is exact, if the server has /tokenize, or else as
// words.
class Prompts {
 public:
  Prompts(const BenchOptions& options, std::optional<json::array> token_ids)
      : length_(options.random_input_len), random_(options.seed), is_text_(!token_ids) {
    if (token_ids) {
      pieces_ = std::move(*token_ids);
    } else {
      std::istringstream words{std::string(kWords)};
      for (std::string word; words >> word;) pieces_.emplace_back(" " + word);
    }
    append(prefix_, options.random_prefix_len);
  }

  json::value next() {
    json::array prompt = prefix_;
    append(prompt, length_);
    if (!is_text_) return prompt;
    json::string text;
    for (const json::value& word : prompt) text += word.get_string();
    return text;
  }

 private:
  void append(json::array& prompt, int count) {
    for (int i = 0; i < count; ++i) prompt.push_back(pieces_[random_() % pieces_.size()]);
  }

  int length_;
  std::mt19937_64 random_;
  bool is_text_;
  json::array pieces_;
  json::array prefix_;
};

// Counts come from the server's usage. Without it, they are what was sent and the number of chunks.
Measurement measure(const Connection& connection, const json::object& body, int64_t input_tokens) {
  Measurement result{.input_tokens = input_tokens};
  std::optional<int64_t> output_tokens;
  const Clock::time_point start = Clock::now();
  const auto take = [&](const json::value& event) {
    const bool only_closes =
        has(event, "/choices/0/finish_reason") && text_at(event, "/choices/0/text").empty();
    if (has(event, "/choices/0") && (!only_closes || result.chunk_seconds.empty())) {
      result.chunk_seconds.push_back(seconds_since(start));
    }
    if (!has(event, "/usage")) return;
    output_tokens = count_at(event, "/usage/completion_tokens");
    result.input_tokens = count_at(event, "/usage/prompt_tokens").value_or(input_tokens);
    result.cached_tokens = count_at(event, "/usage/prompt_tokens_details/cached_tokens").value_or(0);
  };
  try {
    connection.stream("/completions", body, take);
    if (result.chunk_seconds.empty()) result.error = "the server sent no token";
  } catch (const std::runtime_error& error) {
    result.error = error.what();
  }
  result.seconds = seconds_since(start);
  result.output_tokens = output_tokens.value_or(std::ssize(result.chunk_seconds));
  return result;
}

void check(const BenchOptions& options) {
  const auto require = [](const char* flag, int value, int minimum) {
    if (value >= minimum) return;
    throw std::runtime_error(flag + (" must be at least " + std::to_string(minimum)) + ", not " +
                             std::to_string(value));
  };
  require("--num-prompts", options.num_prompts, 1);
  require("--max-concurrency", options.max_concurrency, 0);
  require("--random-prefix-len", options.random_prefix_len, 0);
  require("--random-input-len", options.random_input_len, options.random_prefix_len > 0 ? 0 : 1);
  require("--random-output-len", options.random_output_len, 1);
  require("--num-warmups", options.num_warmups, 0);
}

}  // namespace

int run_bench(const BenchOptions& options, std::ostream& out) {
  check(options);
  const Connection connection(options.base_url, options.api_key);
  const std::string model = connection.choose_model(options.model);
  Prompts prompts(options, connection.tokenize(model, kWords));
  const auto next_body = [&] {
    return json::object{{"model", model},
                        {"prompt", prompts.next()},
                        {"max_tokens", options.random_output_len},
                        {"temperature", 0},
                        {"ignore_eos", true},
                        {"stream", true},
                        {"stream_options", json::object{{"include_usage", true}}}};
  };
  const int64_t input_tokens = int64_t{options.random_prefix_len} + options.random_input_len;
  for (int i = 0; i < options.num_warmups; ++i) {
    const Measurement warmup = measure(connection, next_body(), input_tokens);
    if (!warmup.error.empty()) throw std::runtime_error(warmup.error);
  }
  std::vector<json::object> bodies(options.num_prompts);
  std::ranges::generate(bodies, next_body);

  std::vector<Measurement> results(bodies.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < bodies.size(); i = next++)
      results[i] = measure(connection, bodies[i], input_tokens);
  };
  const int concurrency = options.max_concurrency > 0 ? std::min(options.max_concurrency, options.num_prompts)
                                                      : options.num_prompts;
  const Clock::time_point start = Clock::now();
  {
    // They sleep in poll(), so they leave the cores to a server on the same machine.
    std::vector<std::jthread> clients(concurrency);
    for (std::jthread& client : clients) client = std::jthread(work);
  }
  print_report(results, seconds_since(start), options.json, out);
  return std::ranges::all_of(results, [](const Measurement& result) { return result.error.empty(); }) ? 0 : 1;
}

}  // namespace sluice::client
