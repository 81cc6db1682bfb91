#include "client/bench_report.h"

#include <algorithm>
#include <array>
#include <boost/json/serialize.hpp>
#include <iomanip>
#include <numeric>
#include <ostream>
#include <set>

namespace sluice::client {
namespace {

namespace json = boost::json;

struct Total {
  const char* key;
  const char* label;
  json::value value;
};

struct Latency {
  const char* key;
  const char* label;
  std::vector<double> seconds;
};

constexpr std::array kStatistics{"mean", "median", "p99", "max"};

// In milliseconds, in the order of kStatistics.
std::array<double, 4> summarise(std::vector<double> seconds) {
  if (seconds.empty()) return {};
  std::ranges::sort(seconds);
  const auto quantile = [&](double share) {
    const double place = share * static_cast<double>(seconds.size() - 1);
    const auto below = static_cast<size_t>(place);
    const double above = seconds[std::min(below + 1, seconds.size() - 1)];
    return 1000 * (seconds[below] + (place - static_cast<double>(below)) * (above - seconds[below]));
  };
  const double mean = std::reduce(seconds.begin(), seconds.end()) / static_cast<double>(seconds.size());
  return {1000 * mean, quantile(0.5), quantile(0.99), quantile(1)};
}

std::vector<Total> totals(const std::vector<Measurement>& requests, double duration) {
  int64_t completed = 0;
  Measurement sum;
  for (const Measurement& request : requests) {
    if (!request.error.empty()) continue;
    ++completed;
    sum.input_tokens += request.input_tokens;
    sum.cached_tokens += request.cached_tokens;
    sum.output_tokens += request.output_tokens;
  }
  const auto rate = [&](int64_t count) { return static_cast<double>(count) / duration; };
  return {{"completed", "Successful requests", completed},
          {"failed", "Failed requests", std::ssize(requests) - completed},
          {"duration", "Duration (s)", duration},
          {"total_input_tokens", "Input tokens", sum.input_tokens},
          {"total_cached_tokens", "  of which cached", sum.cached_tokens},
          {"total_output_tokens", "Output tokens", sum.output_tokens},
          {"request_throughput", "Requests/s", rate(completed)},
          {"output_throughput", "Output tokens/s", rate(sum.output_tokens)},
          {"total_token_throughput", "Total tokens/s", rate(sum.input_tokens + sum.output_tokens)}};
}

std::vector<Latency> latencies(const std::vector<Measurement>& requests) {
  Latency first{"ttft", "Time to first token"};
  Latency per_token{"tpot", "Time per output token"};
  Latency gaps{"itl", "Inter-token latency"};
  Latency whole{"e2el", "End to end"};
  for (const Measurement& request : requests) {
    if (!request.error.empty()) continue;
    const std::vector<double>& chunks = request.chunk_seconds;
    first.seconds.push_back(chunks.front());
    whole.seconds.push_back(request.seconds);
    for (size_t i = 1; i < chunks.size(); ++i) gaps.seconds.push_back(chunks[i] - chunks[i - 1]);
    if (request.output_tokens < 2) continue;
    per_token.seconds.push_back((request.seconds - chunks.front()) /
                                static_cast<double>(request.output_tokens - 1));
  }
  return {first, per_token, gaps, whole};
}

void print_json(const std::vector<Total>& totals, const std::vector<Latency>& latencies,
                const std::set<std::string>& errors, std::ostream& out) {
  json::object report;
  for (const Total& total : totals) report[total.key] = total.value;
  for (const Latency& latency : latencies) {
    const std::array figures = summarise(latency.seconds);
    for (size_t i = 0; i < figures.size(); ++i)
      report[std::string(kStatistics[i]) + "_" + latency.key + "_ms"] = figures[i];
  }
  report["errors"] = json::array(errors.begin(), errors.end());
  out << json::serialize(report) << '\n';
}

void print_table(const std::vector<Total>& totals, const std::vector<Latency>& latencies,
                 const std::set<std::string>& errors, std::ostream& out) {
  const auto row = [&](const char* label) -> std::ostream& {
    return out << std::left << std::setw(24) << label << std::right;
  };
  for (const Total& total : totals) {
    row(total.label) << std::fixed << std::setprecision(total.value.is_double() ? 2 : 0) << std::setw(11)
                     << total.value.to_number<double>() << '\n';
  }
  out << '\n' << std::setprecision(2);
  row("Latency (ms)");
  for (const char* statistic : kStatistics) out << std::setw(11) << statistic;
  out << '\n';
  for (const Latency& latency : latencies) {
    if (latency.seconds.empty()) continue;
    row(latency.label);
    for (const double figure : summarise(latency.seconds)) out << std::setw(11) << figure;
    out << '\n';
  }
  for (const std::string& error : errors) out << "error: " << error << '\n';
}

}  // namespace

void print_report(const std::vector<Measurement>& requests, double duration, bool as_json,
                  std::ostream& out) {
  std::set<std::string> errors;
  for (const Measurement& request : requests) {
    if (!request.error.empty()) errors.insert(request.error);
  }
  (as_json ? print_json : print_table)(totals(requests, duration), latencies(requests), errors, out);
}

}  // namespace sluice::client
