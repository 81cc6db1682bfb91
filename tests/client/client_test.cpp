// Both clients against mocks of the servers that they meet.
#include <gmock/gmock.h>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <sstream>

#include "client/bench.h"
#include "client/bench_report.h"
#include "client/chat.h"
#include "support/mock_server.h"

namespace sluice::client {
namespace {

namespace json = boost::json;
using testing::HasSubstr;

std::string events(const std::vector<std::string>& payloads) {
  std::string body = ": keep-alive\r\n\r\n";
  for (const std::string& payload : payloads) body += "data: " + payload + "\r\n\r\n";
  return http_answer(200, body);
}

// Answers each completion with the next of `replies`, and then with the last again.
MockServer serving(std::vector<std::string> replies, bool has_tokenizer = true) {
  return MockServer([=, next = size_t{0}](const MockRequest& request) mutable {
    if (request.path == "/v1/models") return http_answer(200, R"({"data":[{"id":"tiny"}]})");
    if (request.path == "/tokenize")
      return http_answer(has_tokenizer ? 200 : 404, R"({"tokens":[5,6,7,8,9]})");
    return replies[std::min(next++, replies.size() - 1)];
  });
}

json::value last_body(const MockServer& server, size_t back = 0) {
  const std::vector<MockRequest> requests = server.requests();
  return json::parse(requests.at(requests.size() - 1 - back).body);
}

const std::string kText = R"({"choices":[{"text":"ab","finish_reason":null}],"usage":null})";

json::value bench(const MockServer& server, BenchOptions options, int expected_status = 0) {
  options.base_url = server.url() + "/v1/";
  options.json = true;
  std::ostringstream out;
  EXPECT_EQ(run_bench(options, out), expected_status);
  return json::parse(out.str());
}

TEST(Bench, SendsExactPromptsAndTrustsTheServersCounts) {
  const MockServer server = serving({events(
      {kText, kText,
       R"({"choices":[{"text":"","finish_reason":"length"}],)"
       R"("usage":{"prompt_tokens":50,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":20}}})"})});
  const json::value report =
      bench(server, {.api_key = "key",
                     .dataset = {.num_prompts = 4, .input_len = 30, .output_len = 7, .prefix_len = 20},
                     .max_concurrency = 2,
                     .num_warmups = 1});
  EXPECT_EQ(report.at("completed"), 4);
  EXPECT_EQ(report.at("total_input_tokens"), 200);
  EXPECT_EQ(report.at("total_cached_tokens"), 80);
  EXPECT_EQ(report.at("total_output_tokens"), 28);
  EXPECT_EQ(server.requests().size(), 2 + 5);
  EXPECT_EQ(server.requests().back().header("Authorization"), "Bearer key");

  const json::array first = last_body(server).at("prompt").as_array();
  const json::array second = last_body(server, 1).at("prompt").as_array();
  ASSERT_EQ(first.size(), 50);
  EXPECT_TRUE(std::equal(first.begin(), first.begin() + 20, second.begin()));
  EXPECT_NE(first, second);
  EXPECT_EQ(last_body(server).at("max_tokens"), 7);
  EXPECT_EQ(last_body(server).at("model"), "tiny");
}

TEST(Bench, FallsBackToWordsAndChunks) {
  const MockServer server = serving({events({kText, kText, kText, "[DONE]"})}, false);
  EXPECT_EQ(bench(server, {.dataset = {.num_prompts = 2, .input_len = 9}}).at("total_output_tokens"), 6);
  EXPECT_EQ(std::ranges::count(last_body(server).at("prompt").as_string(), ' '), 9);
}

TEST(Bench, CountsEveryKindOfFailure) {
  const MockServer server =
      serving({http_answer(400, R"({"error":{"message":"too\nlong"}})"), events({kText}),
               events({kText, R"({"error":{"message":"out of memory"}})", "[DONE]"}), events({"[DONE]"}),
               events({kText, "[DONE]"})});
  const json::value report = bench(server, {.dataset = {.num_prompts = 5}}, 1);
  EXPECT_EQ(report.at("failed"), 4);
  EXPECT_EQ(report.at("total_output_tokens"), 1);
  for (const char* cause : {"HTTP 400: too long", "ended before", "out of memory", "no token"}) {
    EXPECT_THAT(json::serialize(report.at("errors")), HasSubstr(cause));
  }
  EXPECT_THAT([&] { bench(server, {.dataset = {.num_prompts = 0}}); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("--num-prompts")));
}

TEST(Bench, ComputesLatencyAndThroughput) {
  const std::vector<Measurement> requests{{"", {0.5, 0.75, 1.5}, 1.5, 10, 0, 5}, {"", {1.5}, 2, 30, 0, 1}};
  std::ostringstream out;
  print_report(requests, 2, true, out);
  const json::value report = json::parse(out.str());
  EXPECT_EQ(report.at("output_throughput"), 3.0);
  EXPECT_EQ(report.at("total_token_throughput"), 23.0);
  EXPECT_EQ(report.at("median_ttft_ms"), 1000.0);
  EXPECT_EQ(report.at("mean_tpot_ms"), 250.0);
  EXPECT_EQ(report.at("max_itl_ms"), 750.0);
  print_report(requests, 2, false, out);
  EXPECT_THAT(out.str(), testing::ContainsRegex("Inter-token latency +500.00 +500.00 +745.00 +750.00"));
}

std::string delta(const std::string& fields) { return R"({"choices":[{"delta":{)" + fields + "}}]}"; }

TEST(Chat, KeepsTheHistoryAndSurvivesAFailedTurn) {
  const MockServer server = serving({events({delta(R"("reasoning":"hmm")"), delta(R"("content":"Hel")"),
                                             delta(R"("content":"lo")"), "[DONE]"}),
                                     http_answer(400, R"({"error":{"message":"too long"}})"),
                                     events({delta(R"("content":"\u001b[2JBye\u009b")"), "[DONE]"})});
  std::istringstream in("\xEF\xBB\xBFone\r\n\r\ntwo\nthree");
  std::ostringstream out;
  std::ostringstream notes;
  EXPECT_EQ(run_chat({.url = server.url(), .system_prompt = "Be brief."}, in, out, notes), 1);
  EXPECT_EQ(out.str(), "Hello\n[2JBye\n");
  EXPECT_THAT(notes.str(), testing::AllOf(HasSubstr("(thinking) hmm"), HasSubstr("too long")));
  EXPECT_EQ(json::serialize(last_body(server).at("messages")),
            R"([{"role":"system","content":"Be brief."},{"role":"user","content":"one"},)"
            R"({"role":"assistant","content":"Hello"},{"role":"user","content":"three"}])");
}

TEST(Chat, QuickSendsOneMessage) {
  const MockServer server = serving({events({delta(R"("content":"4")"), "[DONE]"})});
  std::istringstream in("ignored\n");
  std::ostringstream out;
  EXPECT_EQ(run_chat({.url = server.url(), .model_name = "other", .quick = "2+2?"}, in, out, out), 0);
  EXPECT_EQ(out.str(), "4\n");
  EXPECT_EQ(last_body(server).at("model"), "other");
}

TEST(Chat, SaysWhenTheServerHangsUp) {
  const MockServer server([](const MockRequest&) { return ""; });
  std::stringstream unused;
  EXPECT_THAT([&] { run_chat({.url = server.url()}, unused, unused, unused); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("no answer from")));
}

}  // namespace
}  // namespace sluice::client
