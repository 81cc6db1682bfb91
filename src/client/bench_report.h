// From the timings of single requests to the benchmark's figures.
#pragma once

#include <boost/json/object.hpp>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

namespace sluice::client {

struct Measurement {
  std::string error;                  // empty if the request succeeded
  std::vector<double> chunk_seconds;  // when each chunk of tokens came, since the request was sent
  double seconds = 0;
  int64_t input_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t output_tokens = 0;
};

// The JSON's keys are those of `vllm bench serve`, where it has the figure.
boost::json::object report_json(const std::vector<Measurement>& requests, double duration,
                                const std::vector<double>& percentiles);
void print_report(const std::vector<Measurement>& requests, double duration, bool as_json, std::ostream& out,
                  const std::vector<double>& percentiles = {99});

// Both give 0 for no values. A percentile is interpolated, as NumPy's is.
double mean(const std::vector<double>& values);
double percentile(std::vector<double> values, double percent);

}  // namespace sluice::client
