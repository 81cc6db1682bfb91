// `sluice check`: a minute's proof that a model works here, through the same routes that clients use.
#include <fmt/core.h>

#include <chrono>
#include <cmath>
#include <cstdio>

#include "api/field.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/load.h"
#include "cli/options.h"
#include "server/local_client.h"

namespace sluice::cli {
namespace {

using api::Field;

constexpr std::string_view kPassage =
    "Bread is made from flour, water, salt and yeast. First, the ingredients are mixed in a large bowl until "
    "they form a "
    "soft dough. The dough is then kneaded for about ten minutes, which makes it smooth and elastic. After "
    "that, it is "
    "covered with a cloth and left in a warm place to rise. During this time the yeast feeds on the sugars "
    "in the flour and "
    "produces carbon dioxide, so the dough slowly doubles in size. When it is ready, the baker shapes it "
    "into a loaf and lets "
    "it rise a second time. Finally, the loaf is baked in a hot oven until the crust is golden brown. It is "
    "best to let the "
    "bread cool before cutting it.";

// SmolLM2-135M scores 5 on the passage and GPT-2 scores 9, so this leaves a working model ample room.
constexpr double kHighestPerplexity = 100;
constexpr int kSpeedPromptTokens = 512;
constexpr int kSpeedOutputTokens = 64;

enum class Verdict { kPassed, kFailed, kSkipped };

struct Finding {
  Verdict verdict;
  std::string detail;
};

Finding judge(bool passed, std::string detail) {
  return {passed ? Verdict::kPassed : Verdict::kFailed, std::move(detail)};
}

json::object message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

class Checker {
 public:
  Checker(server::App& app, const service::Service& service) : app_(app), service_(service) {}

  // Chat models are scored on the passage as their own answer: some are poor at bare text.
  Finding perplexity() {
    json::object body{{"prompt_logprobs", 0},
                      {"max_tokens", 1},
                      {"chat_template_kwargs", json::object{{"enable_thinking", false}}}};
    if (chats()) {
      body["messages"] = json::array{message("user", "Explain how bread is made, in one paragraph."),
                                     message("assistant", kPassage)};
      body["continue_final_message"] = true;
    } else {
      body["prompt"] = kPassage;
    }
    const json::value reply = post("/invocations", std::move(body));
    const json::array& positions =
        reply.at_pointer(chats() ? "/prompt_logprobs" : "/choices/0/prompt_logprobs").as_array();
    const size_t count =
        std::min(service_.render(TextInput{std::string(kPassage), false}).tokens.size(), positions.size()) -
        1;
    double sum = 0;
    for (size_t at = positions.size() - count; at < positions.size(); ++at) {
      sum += positions[at].as_object().begin()->value().at("logprob").to_number<double>();
    }
    const double perplexity = std::exp(-sum / static_cast<double>(count));
    return judge(perplexity < kHighestPerplexity, fmt::format("{:.2f} over {} tokens; the bound is {}",
                                                              perplexity, count, kHighestPerplexity));
  }

  Finding plain_answer() {
    if (!chats()) return {Verdict::kSkipped, "the model has no chat template"};
    const json::value reply =
        chat({{"messages", only(message("user", "What is the capital of France?"))}}, false);
    const std::string_view answer = Field(reply)["content"].text();
    return judge(answer.find("Paris") != std::string_view::npos,
                 "the capital of France: " + api::excerpt(answer));
  }

  Finding thinking_turn() {
    if (!chats()) return {Verdict::kSkipped, "the model has no chat template"};
    const json::value reply =
        chat({{"messages", only(message("user", "What is 17 + 25? Answer with the number."))}}, true);
    const std::string_view reasoning = Field(reply)["reasoning"].text();
    const std::string_view answer = Field(reply)["content"].text();
    if (reasoning.empty()) return {Verdict::kSkipped, "the model did not think"};
    return judge(
        answer.find("42") != std::string_view::npos,
        fmt::format("{} bytes of reasoning, then 17 + 25: {}", reasoning.size(), api::excerpt(answer)));
  }

  Finding tool_loop() {
    if (!chats() || service_.processor().dialect_name() == "none")
      return {Verdict::kSkipped, "the chat template has no tools"};
    json::object body = api::parse_object(R"({
      "messages": [{"role": "user", "content": "What is the temperature in Oslo now? Use the tool."}],
      "tools": [{"type": "function", "function": {"name": "get_temperature", "description": "The temperature in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}}]})",
                                          "");
    const json::value asked = chat(body, false);
    const std::vector<Field> calls = Field(asked)["tool_calls"].items();
    if (calls.empty())
      return {Verdict::kFailed, "no call was made: " + api::excerpt(Field(asked)["content"].text())};
    const std::string_view arguments = calls.front()["function"]["arguments"].text();
    json::object result = message("tool", "17 degrees Celsius");
    result["tool_call_id"] = calls.front()["id"].value();
    body["messages"].as_array().push_back(asked);
    body["messages"].as_array().push_back(std::move(result));
    const json::value answered = chat(body, false);
    const std::string_view answer = Field(answered)["content"].text();
    return judge(
        arguments.find("Oslo") != std::string_view::npos && answer.find("17") != std::string_view::npos,
        fmt::format("called with {}, then {}", api::excerpt(arguments), api::excerpt(answer)));
  }

  Finding cache_hit() {
    json::object body{{"max_tokens", 8},
                      {"temperature", 0},
                      {"logprobs", chats() ? json::value(true) : json::value(0)},
                      {"cache_salt", api::random_id()}};
    body[chats() ? "messages" : "prompt"] =
        chats() ? json::value(only(message("user", kPassage))) : json::value(kPassage);
    const json::value cold = post("/invocations", body);
    const json::value warm = post("/invocations", body);
    const int64_t cached = warm.at_pointer("/usage/prompt_tokens_details/cached_tokens").as_int64();
    const bool same = cold.at("choices") == warm.at("choices");
    return judge(cached > 0 && same, fmt::format("{} of {} tokens were cached; the logprobs are {}", cached,
                                                 warm.at_pointer("/usage/prompt_tokens").as_int64(),
                                                 same ? "identical" : "different"));
  }

  Finding prefill_speed() {
    const int length = std::min(kSpeedPromptTokens, service_.options().max_model_len - 1);
    json::array prompt;
    for (int index = 0; index < length; ++index) prompt.emplace_back(index % service_.options().vocab_size);
    return speed({{"prompt", std::move(prompt)}, {"max_tokens", 1}}, "prompt_tokens");
  }

  Finding decode_speed() {
    return speed({{"prompt", "A"}, {"max_tokens", kSpeedOutputTokens}, {"ignore_eos", true}},
                 "completion_tokens");
  }

 private:
  bool chats() const { return !service_.processor().chat_template().empty(); }

  static json::array only(json::object item) {
    json::array list;
    list.push_back(std::move(item));
    return list;
  }

  json::value post(const char* path, json::object body) {
    const server::HttpResponse response = server::post_locally(app_, path, api::to_json(std::move(body)));
    json::value reply = api::parse_json(response.body, "the reply");
    if (response.status != 200)
      throw std::runtime_error(std::string(Field(reply)["error"]["message"].text()));
    return reply;
  }

  // The reply's message. The budget also holds models that cannot stop thinking.
  json::value chat(json::object body, bool thinks) {
    body.insert({{"temperature", 0},
                 {"max_tokens", 320},
                 {"thinking_token_budget", 128},
                 {"reasoning_effort", "low"}});
    body["chat_template_kwargs"] = json::object{{"enable_thinking", thinks}};
    return post("/v1/chat/completions", std::move(body)).at_pointer("/choices/0/message");
  }

  Finding speed(json::object body, std::string_view counted) {
    body["cache_salt"] = api::random_id();
    const auto start = std::chrono::steady_clock::now();
    const auto tokens = post("/v1/completions", std::move(body)).at("usage").at(counted).to_number<double>();
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return {Verdict::kPassed, fmt::format("{:.1f} tokens/s over {} tokens", tokens / seconds, tokens)};
  }

  server::App& app_;
  const service::Service& service_;
};

std::string table_cell(std::string_view text) {
  std::string cell;
  for (const char letter : text)
    cell += letter == '|' ? "\\|" : letter == '\n' ? " " : std::string(1, letter);
  return cell;
}

int check(const Command& command, const Settings& command_line) {
  const Resolved resolved = resolve_serve_settings(command, command_line);
  log_settings(resolved);
  server::App app(app_options(resolved.settings));
  const service::Service& service = *load(resolved.settings, app).service;
  Checker checker(app, service);
  fmt::print("{}\n\nSettings: `{}`\n\n{}\n\n| Check | Result | Detail |\n| --- | --- | --- |\n",
             machine_summary(), api::to_json(resolved.settings.to_json(true)),
             service.processor().describe());
  bool failed = false;
  for (const auto& [name, method] :
       {std::pair{"perplexity", &Checker::perplexity}, std::pair{"plain answer", &Checker::plain_answer},
        std::pair{"thinking turn", &Checker::thinking_turn}, std::pair{"tool loop", &Checker::tool_loop},
        std::pair{"cache hit", &Checker::cache_hit}, std::pair{"prefill speed", &Checker::prefill_speed},
        std::pair{"decode speed", &Checker::decode_speed}}) {
    Finding finding;
    try {
      finding = (checker.*method)();
    } catch (const std::exception& error) {
      finding = {Verdict::kFailed, error.what()};
    }
    failed = failed || finding.verdict == Verdict::kFailed;
    fmt::print("| {} | {} | {} |\n", name,
               finding.verdict == Verdict::kPassed   ? "ok"
               : finding.verdict == Verdict::kFailed ? "FAILED"
                                                     : "skipped",
               table_cell(finding.detail));
    std::fflush(stdout);
  }
  return failed ? 1 : 0;
}

}  // namespace

Subcommand check_command() {
  return {{"check", "Loads a model as `serve` would, tries it, and prints a table for a bug report.",
           "--model", serve_sections()},
          check};
}

}  // namespace sluice::cli
