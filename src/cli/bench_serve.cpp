// `sluice bench serve`.
#include <fmt/chrono.h>

#include <algorithm>
#include <iostream>

#include "cli/bench_flags.h"
#include "cli/commands.h"
#include "cli/values.h"
#include "client/bench.h"

namespace sluice::cli {
namespace {

using enum FlagType;

const std::vector<Flag> kSamplingFlags = {
    {"--temperature", kNumber, "", "Sent with each request, in place of 0."},
    {"--top-p", kNumber, "", "Sent with each request."},
    {"--top-k", kInteger, "", "Likewise.", "-1 2147483647"},
    {"--min-p", kNumber, "", "Likewise."},
    {"--frequency-penalty", kNumber, "", "Likewise.", "-2 2"},
    {"--presence-penalty", kNumber, "", "Likewise.", "-2 2"},
    {"--repetition-penalty", kNumber, "", "Likewise."},
    {"--logprobs", kInteger, "", "Likewise."},
    {"--chat-template-kwargs", kJson, "", "Likewise."},
    {"--ignore-eos", kSwitch, "true", "Makes each reply as long as was asked."},
};

json::object extra_body(const Settings& settings) {
  json::object body =
      settings.given("--extra-body") ? settings.value("--extra-body").as_object() : json::object();
  for (const Flag& flag : kSamplingFlags) {
    std::string key(flag.name().substr(2));
    std::ranges::replace(key, '-', '_');
    if (settings.given(flag.name())) body[key] = settings.value(flag.name());
  }
  return body;
}

double number_in(std::string_view flag, const std::string& text, std::string_view range) {
  return read_value({flag, kNumber, "", "", range}, {&text, 1}).as_double();
}

client::BenchOptions bench_options(const Settings& settings) {
  const std::string address =
      fmt::format("http://{}:{}", settings.text("--host"), settings.integer("--port"));
  const std::string rate = settings.text("--request-rate");
  client::BenchOptions options{
      .base_url = settings.given("--base-url") ? settings.text("--base-url") : address,
      .api_key = api_key(settings),
      .model = settings.text(settings.given("--served-model-name") ? "--served-model-name" : "--model"),
      .dataset = dataset_options(settings, 512),
      .chat = settings.text("--backend") == "openai-chat" ||
              settings.text("--endpoint") == "/v1/chat/completions",
      .extra_body = extra_body(settings),
      .max_concurrency = settings.integer("--max-concurrency"),
      .request_rate = rate == "inf" ? 0 : number_in("--request-rate", rate, "0.000001 1000000000"),
      .burstiness = settings.number("--burstiness"),
      .num_warmups = settings.integer("--num-warmups"),
      .percentiles = {},
      .json = settings.on("--json")};
  const std::string percentiles = settings.text("--metric-percentiles");
  for (const std::string_view percent : words(percentiles, ','))
    options.percentiles.push_back(number_in("--metric-percentiles", std::string(percent), "0 100"));
  return options;
}

int bench_serve(const Command& /*command*/, const Settings& settings) {
  for (const std::string& note : settings.notes()) fmt::print(stderr, "{}\n", note);
  const std::string date = fmt::format("{:%Y%m%d-%H%M%S}", fmt::localtime(std::time(nullptr)));
  json::object result{{"date", date}, {"label", settings.value("--label")}};
  for (const char* flag :
       {"--backend", "--num-prompts", "--request-rate", "--burstiness", "--max-concurrency"}) {
    std::string key(flag + 2);
    std::ranges::replace(key, '-', '_');
    result[key] = settings.value(flag);
  }
  for (const std::string& pair : settings.list("--metadata")) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos)
      throw UsageError("--metadata must be KEY=VALUE, but is " + api::excerpt(pair));
    result[pair.substr(0, equals)] = pair.substr(equals + 1);
  }
  const bool saves = settings.on("--save-result") || settings.on("--append-result");
  const std::filesystem::path folder = settings.text("--result-dir");
  if (saves && !folder.empty()) std::filesystem::create_directories(folder);

  json::object report;
  const int status = client::run_bench(bench_options(settings), std::cout, &report);
  result.insert(report.begin(), report.end());
  const std::string name =
      settings.given("--result-filename") ? settings.text("--result-filename") : "sluice-" + date + ".json";
  if (saves) write_result(folder / name, result, settings.on("--append-result"));
  return status;
}

}  // namespace

Subcommand bench_serve_command() {
  const FlagSection server{
      "Server",
      {
          {"--base-url", kText, "", "The server, in place of --host and --port."},
          {"--host", kText, "127.0.0.1", "Its host."},
          {"--port", kInteger, "8000", "Its port.", "1 65535"},
          {"--api-key", kText, "", "Its key, in place of OPENAI_API_KEY."},
          {"--model --model-name", kText, "", "The model, in place of the first that the server lists."},
          {"--served-model-name", kText, "", "The name to send, in place of --model."},
          {"--backend", kText, "openai", "Completions, or with openai-chat, Chat Completions.",
           "openai vllm openai-chat"},
          {"--endpoint", kText, "", "Another way to choose between them.",
           "/v1/completions /v1/chat/completions"},
      }};
  FlagSection load{
      "Requests",
      {
          {"--max-concurrency --concurrency", kSize, "0", "How many are open at once; 0 for all."},
          {"--request-rate", kText, "inf", "How many begin each second, on average."},
          {"--burstiness", kNumber, "1", "1 is a Poisson process, and lower is burstier.",
           "0.000001 1000000000"},
          {"--seed", kInteger, "0", "Seeds the prompts and their times.", "0 9223372036854775807"},
          {"--extra-body", kJson, "", "Further fields of each request."},
      }};
  load.flags.insert(load.flags.end(), kSamplingFlags.begin(), kSamplingFlags.end());
  const FlagSection report{"Report",
                           {
                               {"--json", kSwitch, "", "Prints JSON rather than a table."},
                               {"--metric-percentiles", kText, "99", "Of each latency, with commas between."},
                               {"--save-result", kSwitch, "", "Also writes the JSON to a file."},
                               {"--append-result", kSwitch, "", "Likewise, as one more line of that file."},
                               {"--result-dir", kText, "", "Its folder."},
                               {"--result-filename", kText, "", "Its name, in place of one with the date."},
                               {"--label", kText, "", "Kept in that file."},
                               {"--metadata", kList, "", "KEY=VALUE pairs, also kept there."},
                           }};
  const FlagSection ignored = grouped_section(
      "Noted, with no effect", FlagSupport::kIgnored,
      {{"The server's tokenizer is used.",
        "--tokenizer=,--tokenizer-mode=,--trust-remote-code,--skip-tokenizer-init"},
       {"Every latency is reported, with no progress bar.", "--percentile-metrics=,--disable-tqdm"}});
  return {{"bench serve",
           "Loads any OpenAI-compatible server, and reports throughput and latency.",
           "",
           {server, dataset_flags("16"), load, report, ignored}},
          bench_serve};
}

}  // namespace sluice::cli
