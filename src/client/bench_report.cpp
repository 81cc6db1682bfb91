#include "client/bench_report.h"

#include <algorithm>
#include <boost/json/serialize.hpp>
#include <iomanip>
#include <numeric>
#include <ostream>
#include <set>
#include <sstream>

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

// Each statistic's name, and its value in milliseconds.
std::vector<std::pair<std::string, double>> summarise(const std::vector<double>& seconds,
                                                      const std::vector<double>& percentiles) {
  std::vector<std::pair<std::string, double>> figures = {{"mean", mean(seconds)},
                                                         {"median", percentile(seconds, 50)}};
  for (const double percent : percentiles) {
    std::ostringstream name;
    name << 'p' << percent;
    figures.emplace_back(name.str(), percentile(seconds, percent));
  }
  figures.emplace_back("max", percentile(seconds, 100));
  for (auto& figure : figures) figure.second *= 1000;
  return figures;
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

std::set<std::string> errors(const std::vector<Measurement>& requests) {
  std::set<std::string> distinct;
  for (const Measurement& request : requests) {
    if (!request.error.empty()) distinct.insert(request.error);
  }
  return distinct;
}

}  // namespace

double mean(const std::vector<double>& values) {
  return values.empty() ? 0 : std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

double percentile(std::vector<double> values, double percent) {
  if (values.empty()) return 0;
  std::ranges::sort(values);
  const double place = percent / 100 * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(place);
  const double above = values[std::min(below + 1, values.size() - 1)];
  return values[below] + (place - static_cast<double>(below)) * (above - values[below]);
}

json::object report_json(const std::vector<Measurement>& requests, double duration,
                         const std::vector<double>& percentiles) {
  json::object report;
  for (const Total& total : totals(requests, duration)) report[total.key] = total.value;
  for (const Latency& latency : latencies(requests)) {
    for (const auto& [name, figure] : summarise(latency.seconds, percentiles))
      report[name + "_" + latency.key + "_ms"] = figure;
  }
  const std::set<std::string> causes = errors(requests);
  report["errors"] = json::array(causes.begin(), causes.end());
  return report;
}

void print_report(const std::vector<Measurement>& requests, double duration, bool as_json, std::ostream& out,
                  const std::vector<double>& percentiles) {
  if (as_json) {
    out << json::serialize(report_json(requests, duration, percentiles)) << '\n';
    return;
  }
  const auto row = [&](const char* label) -> std::ostream& {
    return out << std::left << std::setw(24) << label << std::right;
  };
  for (const Total& total : totals(requests, duration)) {
    row(total.label) << std::fixed << std::setprecision(total.value.is_double() ? 2 : 0) << std::setw(11)
                     << total.value.to_number<double>() << '\n';
  }
  out << '\n' << std::setprecision(2);
  row("Latency (ms)");
  for (const auto& figure : summarise({}, percentiles)) out << std::setw(11) << figure.first;
  out << '\n';
  for (const Latency& latency : latencies(requests)) {
    if (latency.seconds.empty()) continue;
    row(latency.label);
    for (const auto& figure : summarise(latency.seconds, percentiles)) out << std::setw(11) << figure.second;
    out << '\n';
  }
  for (const std::string& error : errors(requests)) out << "error: " << error << '\n';
}

}  // namespace sluice::client
