// The benchmarks' requests, from the data sets of `vllm bench`.
#pragma once

#include <boost/json/value.hpp>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::client {

struct DatasetOptions {
  enum class Name { kRandom, kShareGpt };  // prefix_repetition is random, with several prefixes

  Name name = Name::kRandom;
  int num_prompts = 16;
  int input_len = 512;   // after the prefix
  int output_len = 128;  // with kShareGpt, 0 takes the length of each recorded reply
  int prefix_len = 0;    // of tokens that prompts share
  int num_prefixes = 1;
  double range_ratio = 0;  // lengths vary evenly by this share of themselves, both ways
  std::string sharegpt;    // the file's text
  bool shuffle = true;
  bool oversample = true;  // repeats conversations if the file has too few
  uint64_t seed = 0;
};

struct SampleRequest {
  boost::json::value prompt;  // token ids, or text
  int input_tokens = 0;
  int output_tokens = 0;
};

// Gives nothing if there is no tokenizer at hand.
using Tokenize = std::function<std::optional<boost::json::array>(std::string_view text)>;

// Random prompts are token ids, whose count is exact, unless `as_text` is set or `tokenize` gives nothing.
// Throws std::runtime_error with one line.
std::vector<SampleRequest> sample_requests(const DatasetOptions& options, const Tokenize& tokenize,
                                           bool as_text);

}  // namespace sluice::client
