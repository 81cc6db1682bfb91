// `sluice bench serve`: a serving benchmark for any OpenAI-compatible server.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

namespace sluice::client {

// Named after the flags of `vllm bench serve`.
struct BenchOptions {
  std::string base_url = "http://127.0.0.1:8000";  // with or without /v1
  std::string api_key;
  std::string model;  // empty: the first that the server lists
  int num_prompts = 16;
  int max_concurrency = 0;  // 0: all at once
  int random_input_len = 512;
  int random_output_len = 128;
  int random_prefix_len = 0;  // tokens that every prompt starts with, on top of random_input_len
  int num_warmups = 0;        // unmeasured requests sent first, one at a time
  uint64_t seed = 0;
  bool json = false;
};

// Prints the report and returns the exit status, which is 1 if any request failed. Throws
// std::runtime_error, with one line, when the server cannot be reached.
int run_bench(const BenchOptions& options, std::ostream& out);

}  // namespace sluice::client
