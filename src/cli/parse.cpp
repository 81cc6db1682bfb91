#include "chat/parse.h"

#include <fmt/core.h>

#include <iostream>
#include <iterator>

#include "checkpoint/checkpoint.h"
#include "cli/commands.h"

namespace sluice::cli {
namespace {

int parse(const Command& /*command*/, const Settings& settings) {
  if (!settings.given("--dialect"))
    throw UsageError("--dialect is required, such as gemma4, harmony, qwen3_coder or hermes");
  chat::ParseOptions options{.dialect = settings.text("--dialect"),
                             .starts_in_reasoning = settings.text("--starts-in") == "reasoning",
                             .cut_by_length = settings.text("--finish") == "length",
                             .chunk = static_cast<size_t>(settings.size("--chunk"))};
  if (settings.given("--tools")) {
    const std::optional<std::string> text = checkpoint::read_text(settings.text("--tools"));
    if (!text)
      throw UsageError(fmt::format("--tools names {}, which does not exist", settings.text("--tools")));
    options.tools = chat::read_tools(*text);
  }
  const std::string raw(std::istreambuf_iterator<char>(std::cin), {});
  fmt::print("{}\n", chat::summarize(chat::parse_output(raw, options)));
  return 0;
}

}  // namespace

Subcommand parse_command() {
  using enum FlagType;
  const FlagSection flags{
      "Flags",
      {
          {"--dialect", kText, "", "A dialect, or any name that --tool-call-parser takes."},
          {"--tools", kText, "", "A JSON file of the tools that were offered, or of the whole request."},
          {"--starts-in", kText, "content", "Where the prompt left the model.", "content reasoning"},
          {"--finish", kText, "stop", "How the output ended.", "stop length"},
          {"--chunk", kSize, "0", "Bytes given to the parser at a time; 0 for all at once."},
      }};
  return {{"parse",
           "Reads a model's raw output on standard input, and prints its reasoning, content and calls.",
           "",
           {flags}},
          parse};
}

}  // namespace sluice::cli
