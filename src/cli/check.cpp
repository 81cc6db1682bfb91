// `sluice check`: a minute's test of whether a model works on this machine.
#include "cli/check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>

#include "api/writer.h"
#include "backends/cuda/devices.h"
#include "cli/commands.h"
#include "cli/engine_args.h"
#include "cli/environment.h"
#include "cli/startup.h"
#include "llm/async_llm.h"
#include "sluice/llm.h"

namespace sluice::cli {
namespace {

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

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

Conversation asking(std::string_view question) { return {.messages = {{.content = std::string(question)}}}; }

bool same_tokens_and_logprobs(const CompletionOutput& first, const CompletionOutput& second) {
  const auto logprob = [](const ScoredPosition& position) { return position.chosen.logprob; };
  return first.token_ids == second.token_ids &&
         std::ranges::equal(first.logprobs, second.logprobs, {}, logprob, logprob);
}

class Checker {
 public:
  explicit Checker(LLM& llm) : llm_(llm), inputs_(llm.impl().inputs()) {}

  // Chat models are scored on the passage as their own answer: some are poor at bare text.
  Finding perplexity() {
    const Conversation conversation{
        .messages = {{Role::kUser, "Explain how bread is made, in one paragraph."},
                     {Role::kAssistant, std::string(kPassage)}},
        .template_kwargs = R"({"enable_thinking":false})",
        .add_generation_prompt = false,
        .continue_final_message = true};
    const std::vector<ScoredPosition> positions =
        generate_one(
            {.inputs = {or_passage(conversation)}, .sampling = {.max_tokens = 1, .prompt_logprobs = 0}})
            .prompt_logprobs;
    const size_t count =
        std::min(llm_.tokenize(TextInput{std::string(kPassage), false}).size(), positions.size()) - 1;
    double sum = 0;
    for (const ScoredPosition& position : std::span(positions).last(count)) sum += position.chosen.logprob;
    const double perplexity = std::exp(-sum / static_cast<double>(count));
    return judge(perplexity < kHighestPerplexity, fmt::format("{:.2f} over {} tokens; the bound is {}",
                                                              perplexity, count, kHighestPerplexity));
  }

  Finding plain_answer() {
    if (!chats()) return {Verdict::kSkipped, "the model has no chat template"};
    const std::string answer = chat(asking("What is the capital of France?"), false).text;
    return judge(contains(answer, "Paris"), "the capital of France: " + api::excerpt(answer));
  }

  Finding thinking_turn() {
    if (!chats()) return {Verdict::kSkipped, "the model has no chat template"};
    const CompletionOutput output = chat(asking("What is 17 + 25? Answer with the number."), true);
    if (output.reasoning.empty()) return {Verdict::kSkipped, "the model did not think"};
    return judge(contains(output.text, "42"),
                 fmt::format("{} bytes of reasoning, then 17 + 25: {}", output.reasoning.size(),
                             api::excerpt(output.text)));
  }

  // A model whose template has no tools is offered them as text, and may never have learned to call one.
  Finding tool_loop() {
    if (!chats()) return {Verdict::kSkipped, "the model has no chat template"};
    Finding finding = run_tool_loop();
    if (finding.verdict == Verdict::kFailed && inputs_.chat().dialect_name() == "none")
      return {Verdict::kSkipped, "the chat template has no tools; offered one as text, " + finding.detail};
    return finding;
  }

  Finding cache_hit() {
    const GenerateRequest request{.inputs = {or_passage(asking(kPassage))},
                                  .sampling = {.temperature = 0, .max_tokens = 8, .logprobs = 0},
                                  .cache_salt = api::random_id()};
    const CompletionOutput cold = generate_one(request);
    const CompletionOutput warm = generate_one(request);
    const bool same = same_tokens_and_logprobs(cold, warm);
    return judge(warm.num_cached_tokens > 0 && same,
                 fmt::format("{} of {} tokens were cached; the logprobs are {}", warm.num_cached_tokens,
                             warm.prompt_token_ids.size(), same ? "identical" : "different"));
  }

  Finding prefill_speed() {
    std::vector<int32_t> prompt(std::min(kSpeedPromptTokens, llm_.max_model_len() - 1));
    for (int index = 0; index < std::ssize(prompt); ++index) prompt[index] = index % inputs_.vocab_size();
    return speed({.inputs = {prompt}, .sampling = {.max_tokens = 1}}, &CompletionOutput::prompt_token_ids);
  }

  Finding decode_speed() {
    return speed(
        {.inputs = {TextInput{"A"}}, .sampling = {.ignore_eos = true, .max_tokens = kSpeedOutputTokens}},
        &CompletionOutput::token_ids);
  }

 private:
  bool chats() const { return !inputs_.chat().chat_template().empty(); }

  Finding run_tool_loop() {
    Conversation conversation = asking("What is the temperature in Oslo now? Use the tool.");
    conversation.tools = {
        {"get_temperature", "The temperature in a city.",
         R"({"type":"object","properties":{"city":{"type":"string"}},"required":["city"]})"}};
    const CompletionOutput asked = chat(conversation, false);
    if (asked.tool_calls.empty()) return {Verdict::kFailed, "no call was made: " + api::excerpt(asked.text)};
    const ToolCall& call = asked.tool_calls.front();
    conversation.messages.push_back({.role = Role::kAssistant,
                                     .content = asked.text,
                                     .reasoning = asked.reasoning,
                                     .tool_calls = asked.tool_calls});
    conversation.messages.push_back(
        {.role = Role::kTool, .content = "17 degrees Celsius", .tool_call_id = call.id});
    const std::string answer = chat(conversation, false).text;
    return judge(contains(call.arguments, "Oslo") && contains(answer, "17"),
                 fmt::format("called with {}, then {}", api::excerpt(call.arguments), api::excerpt(answer)));
  }

  // A base model gets the bare passage.
  Input or_passage(const Conversation& conversation) const {
    return chats() ? Input(conversation) : TextInput{std::string(kPassage)};
  }

  CompletionOutput generate_one(const GenerateRequest& request) { return llm_.generate(request).front(); }

  // The budget also holds models that cannot stop thinking.
  CompletionOutput chat(Conversation conversation, bool thinks) {
    conversation.thinking = {.effort = "low", .token_budget = 128};
    conversation.template_kwargs = fmt::format(R"({{"enable_thinking":{}}})", thinks);
    return llm_.chat(conversation, {.temperature = 0, .max_tokens = 320});
  }

  Finding speed(GenerateRequest request, std::vector<int32_t> CompletionOutput::* counted) {
    request.cache_salt = api::random_id();
    const llm::Clock::time_point start = llm::Clock::now();
    const auto tokens = static_cast<double>((generate_one(request).*counted).size());
    return {Verdict::kPassed, fmt::format("{:.1f} tokens/s over {} tokens",
                                          tokens / llm::seconds(llm::Clock::now() - start), tokens)};
  }

  LLM& llm_;
  const llm::InputProcessor& inputs_;
};

Finding cuda_kernels(const cuda::KernelReport& report) {
  if (!report.mismatch.empty()) return {Verdict::kFailed, report.mismatch};
  const cuda::DeviceInfo& device = report.device;
  const double rate = cuda::measure_bandwidth(device);
  return {
      Verdict::kPassed,
      fmt::format(
          "{} agree with the CPU on {} ({}); a GEMM of one row reads {:.0f} GB/s, {:.0f}% of its bandwidth",
          report.kernels, device.name, device.description, rate / 1e9, 100 * rate / device.bytes_per_second)};
}

std::vector<Check> generation_checks(LLM& llm) {
  std::vector<Check> checks;
  for (const auto& row :
       {std::pair{"perplexity", &Checker::perplexity}, std::pair{"plain answer", &Checker::plain_answer},
        std::pair{"thinking turn", &Checker::thinking_turn}, std::pair{"tool loop", &Checker::tool_loop},
        std::pair{"cache hit", &Checker::cache_hit}, std::pair{"prefill speed", &Checker::prefill_speed},
        std::pair{"decode speed", &Checker::decode_speed}}) {
    checks.push_back({row.first, [&llm, method = row.second] { return (Checker(llm).*method)(); }});
  }
  return checks;
}

std::string table_cell(std::string_view text) {
  std::string cell;
  for (const char letter : text)
    cell += letter == '|' ? "\\|" : letter == '\n' ? " " : std::string(1, letter);
  return cell;
}

int check(const Command& command, const Settings& command_line) {
  const Resolved resolved = resolve_serve_settings(command, command_line);
  log_settings(resolved);
  cuda::always_check_kernels();
  LLM llm(engine_args(resolved.settings));
  const llm::AsyncLLM& model = llm.impl();
  fmt::print("{}\n\nSettings: `{}`\n\n{}\n\n| Check | Result | Detail |\n| --- | --- | --- |\n",
             machine_summary(), api::to_json(resolved.settings.to_json(true)),
             model.generates() ? model.inputs().chat().describe()
             : model.pools()   ? "a pooling model"
                               : "a speech model");
  std::vector<Check> checks;
  for (const cuda::KernelReport& report : cuda::kernel_reports())
    checks.push_back({"CUDA kernels", std::bind_front(cuda_kernels, report)});
  std::ranges::move(model.generates() ? generation_checks(llm)
                    : model.pools()   ? pooling_checks(llm)
                                      : speech_checks(llm),
                    std::back_inserter(checks));

  bool failed = false;
  for (const auto& [name, run] : checks) {
    Finding finding;
    try {
      finding = run();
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
