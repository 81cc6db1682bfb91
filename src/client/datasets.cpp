#include "client/datasets.h"

#include <algorithm>
#include <boost/json/parse.hpp>
#include <cmath>
#include <random>
#include <sstream>

#include "client/connection.h"

namespace sluice::client {
namespace {

namespace json = boost::json;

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

// vLLM leaves out conversations beyond these, so its figures and ours are of the same work.
constexpr int kFewestTokens = 4;
constexpr int kMostPromptTokens = 1024;
constexpr int kMostTokens = 2048;

json::array common_words() {
  json::array words;
  std::istringstream text{std::string(kWords)};
  for (std::string word; text >> word;) words.emplace_back(" " + word);
  return words;
}

json::string joined(const json::array& words) {
  json::string text;
  for (const json::value& word : words) text += word.get_string();
  return text;
}

std::vector<SampleRequest> random_requests(const DatasetOptions& options,
                                           const std::optional<json::array>& ids) {
  const json::array pieces = ids ? *ids : common_words();
  std::mt19937_64 random(options.seed);
  const auto extended = [&](json::array prompt, int count) {
    for (int i = 0; i < count; ++i) prompt.push_back(pieces[random() % pieces.size()]);
    return prompt;
  };
  const auto varied = [&](int length) {
    const int spread = std::min(length - 1, static_cast<int>(std::lround(length * options.range_ratio)));
    return spread <= 0 ? length : length - spread + static_cast<int>(random() % (2 * spread + 1));
  };
  std::vector<json::array> prefixes(std::min(options.num_prefixes, options.num_prompts));
  for (json::array& prefix : prefixes) prefix = extended({}, options.prefix_len);
  std::vector<SampleRequest> requests;
  for (int index = 0; index < options.num_prompts; ++index) {
    json::array prompt = extended(prefixes[index % prefixes.size()], varied(options.input_len));
    const int length = static_cast<int>(prompt.size());
    requests.push_back(
        {ids ? json::value(std::move(prompt)) : joined(prompt), length, varied(options.output_len)});
  }
  if (prefixes.size() > 1 && options.shuffle) std::ranges::shuffle(requests, random);
  return requests;
}

std::vector<SampleRequest> sharegpt_requests(const DatasetOptions& options, const Tokenize& tokenize) {
  json::error_code error;
  json::value file = json::parse(options.sharegpt, error);
  if (!file.is_array()) {
    throw std::runtime_error("--dataset-path must hold a JSON array of conversations" +
                             (error ? ", but is not JSON: " + error.message() : ""));
  }
  std::mt19937_64 random(options.seed);
  if (options.shuffle) std::shuffle(file.get_array().begin(), file.get_array().end(), random);
  if (!tokenize("word")) throw std::runtime_error("the data set sharegpt needs a server with /tokenize");
  const auto length = [&](std::string_view text) {
    return static_cast<int>(tokenize(text).value_or(json::array()).size());
  };

  std::vector<SampleRequest> requests;
  for (const json::value& entry : file.get_array()) {
    if (std::ssize(requests) == options.num_prompts) break;
    if (!has(entry, "/conversations/1/value")) continue;
    const std::string_view prompt = text_at(entry, "/conversations/0/value");
    const int input = length(prompt);
    const int output =
        options.output_len > 0 ? options.output_len : length(text_at(entry, "/conversations/1/value"));
    const bool too_short = input < kFewestTokens || (options.output_len == 0 && output < kFewestTokens);
    if (too_short || input > kMostPromptTokens || input > kMostTokens - output) continue;
    requests.push_back({json::string(prompt), input, output});
  }
  if (requests.empty())
    throw std::runtime_error("--dataset-path has no conversation of two turns and 4 to 1,024 tokens each");
  for (const size_t found = requests.size();
       options.oversample && std::ssize(requests) < options.num_prompts;)
    requests.push_back(SampleRequest(requests[random() % found]));
  return requests;
}

}  // namespace

std::vector<SampleRequest> sample_requests(const DatasetOptions& options, const Tokenize& tokenize,
                                           bool as_text) {
  if (options.name == DatasetOptions::Name::kShareGpt) return sharegpt_requests(options, tokenize);
  return random_requests(options, as_text ? std::nullopt : tokenize(kWords));
}

}  // namespace sluice::client
