// `sluice bench serve`: a serving benchmark for any OpenAI-compatible server.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "client/datasets.h"

namespace sluice::client {

// Named after the flags of `vllm bench serve`.
struct BenchOptions {
  std::string base_url = "http://127.0.0.1:8000";  // with or without /v1
  std::string api_key;
  std::string model;  // empty: the first that the server lists
  DatasetOptions dataset;
  bool chat = false;               // through Chat Completions
  boost::json::object extra_body;  // fields for every request
  int max_concurrency = 0;         // 0: no limit
  double request_rate = 0;         // a second; 0 sends all at once
  double burstiness = 1;
  int num_warmups = 0;  // unmeasured requests sent first, one at a time
  std::vector<double> percentiles = {99};
  bool json = false;
};

// Prints the report, also gives it to `report` as JSON, and returns the exit status, which is 1 if any
// request failed. Throws std::runtime_error, with one line, when the server cannot be reached.
int run_bench(const BenchOptions& options, std::ostream& out, boost::json::object* report = nullptr);

}  // namespace sluice::client
