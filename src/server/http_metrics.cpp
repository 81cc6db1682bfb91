#include "server/http_metrics.h"

#include <fmt/core.h>
#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/summary.h>
#include <prometheus/text_serializer.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <fstream>

#include "base/error_stream.h"

namespace sluice::server {
namespace {

using prometheus::MetricType;
using Buckets = prometheus::Histogram::BucketBoundaries;

constexpr std::array<std::string_view, 5> kUncounted = {"/metrics", "/health", "/load", "/ping", "/version"};
// Any other method shares one label, so that clients cannot add samples without end.
constexpr std::array<std::string_view, 7> kMethods = {"GET",   "HEAD",   "POST",   "PUT",
                                                      "PATCH", "DELETE", "OPTIONS"};

const double kStartSeconds =
    std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();

double seconds_of(const timeval& time) {
  return static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec);
}

void add_process_metrics(std::vector<prometheus::MetricFamily>& families) {
  const auto add = [&](std::string_view name, const char* help, double value) {
    prometheus::ClientMetric metric;
    metric.counter.value = metric.gauge.value = value;
    families.push_back({std::string(name),
                        help,
                        name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge,
                        {metric}});
  };
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  double virtual_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> virtual_pages >> resident_pages;
  const auto page = static_cast<double>(::sysconf(_SC_PAGESIZE));
  std::error_code error;
  const auto open = std::distance(std::filesystem::directory_iterator("/proc/self/fd", error), {});
  add("process_cpu_seconds_total", "User and system CPU time.",
      seconds_of(usage.ru_utime) + seconds_of(usage.ru_stime));
  add("process_virtual_memory_bytes", "Virtual memory.", virtual_pages * page);
  add("process_resident_memory_bytes", "Resident memory.", resident_pages * page);
  add("process_start_time_seconds", "When the process started, since 1970.", kStartSeconds);
  add("process_open_fds", "Open file descriptors.", static_cast<double>(open));
  add("process_max_fds", "The limit on those.", static_cast<double>(files.rlim_cur));
  add("sluice:log_lines_dropped_total",
      "Log lines that were dropped, because standard error was not being read.",
      static_cast<double>(dropped_error_lines()));
}

}  // namespace

struct HttpMetrics::Families {
  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& requests =
      prometheus::BuildCounter().Name("http_requests_total").Help("Requests.").Register(registry);
  prometheus::Family<prometheus::Summary>& request_bytes = prometheus::BuildSummary()
                                                               .Name("http_request_size_bytes")
                                                               .Help("Their Content-Length.")
                                                               .Register(registry);
  prometheus::Family<prometheus::Summary>& response_bytes = prometheus::BuildSummary()
                                                                .Name("http_response_size_bytes")
                                                                .Help("That of responses.")
                                                                .Register(registry);
  prometheus::Family<prometheus::Histogram>& durations = prometheus::BuildHistogram()
                                                             .Name("http_request_duration_seconds")
                                                             .Help("Latency, by handler.")
                                                             .Register(registry);
  prometheus::Histogram& fine_durations =
      prometheus::BuildHistogram()
          .Name("http_request_duration_highr_seconds")
          .Help("Latency, with many buckets.")
          .Register(registry)
          .Add({}, Buckets{0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1,  1.5, 2,
                           2.5,  3,     3.5,  4,     4.5, 5,    7.5, 10,   30, 60});
};

HttpMetrics::HttpMetrics() : families_(std::make_shared<Families>()) {}
HttpMetrics::~HttpMetrics() = default;

std::shared_ptr<void> HttpMetrics::observe(const HttpRequest& request, std::string_view handler,
                                           const HttpResponse& response) {
  if (std::ranges::count(kUncounted, handler) > 0) return nullptr;
  const std::string method = std::ranges::count(kMethods, request.method) > 0 ? request.method : "other";
  prometheus::Labels labels = {{"handler", std::string(handler)}};
  const std::string_view length = request.header("content-length");
  size_t bytes = 0;
  std::from_chars(length.data(), length.data() + length.size(), bytes);
  const prometheus::Summary::Quantiles none;
  families_->request_bytes.Add(labels, none).Observe(static_cast<double>(bytes));
  families_->response_bytes.Add(labels, none).Observe(static_cast<double>(response.body_size()));
  labels.emplace("method", method);
  prometheus::Histogram& durations = families_->durations.Add(labels, Buckets{0.1, 0.5, 1});
  labels.emplace("status", fmt::format("{}xx", response.status / 100));
  families_->requests.Add(labels).Increment();
  return {&durations, [families = families_, arrival = request.arrival](prometheus::Histogram* by_handler) {
            const double seconds =
                std::chrono::duration<double>(std::chrono::steady_clock::now() - arrival).count();
            by_handler->Observe(seconds);
            families->fine_durations.Observe(seconds);
          }};
}

std::string HttpMetrics::scrape() const {
  std::vector<prometheus::MetricFamily> families = families_->registry.Collect();
  add_process_metrics(families);
  return prometheus::TextSerializer().Serialize(families);
}

std::string orca_report(std::string_view format, const engine::Stats& stats) {
  if (format == "TEXT" || format == "text") {
    return fmt::format(
        "TEXT named_metrics.kv_cache_usage_perc={:.6f}, named_metrics.num_requests_waiting={}.0",
        stats.cache_usage, stats.waiting);
  }
  if (format != "JSON" && format != "json") return {};
  return fmt::format(
      R"(JSON {{"named_metrics": {{"kv_cache_usage_perc": {:.6f}, "num_requests_waiting": {}.0}}}})",
      stats.cache_usage, stats.waiting);
}

}  // namespace sluice::server
