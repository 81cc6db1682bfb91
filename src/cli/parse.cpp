#include "chat/parse.h"

#include <fmt/core.h>

#include <iostream>
#include <iterator>

#include "chat/dialects/choose.h"
#include "chat/dialects/dialect_file.h"
#include "checkpoint/checkpoint.h"
#include "cli/commands.h"

namespace sluice::cli {
namespace {

int check_round_trips(std::span<const chat::Dialect> dialects) {
  bool failed = false;
  for (const chat::Dialect& dialect : dialects) {
    const std::vector<std::string> failures = chat::failed_round_trips(dialect);
    fmt::print("{}: {}\n", dialect.name,
               dialect.is_harmony() ? "skipped"
               : failures.empty()   ? "ok"
                                    : "FAILED");
    for (const std::string& failure : failures) fmt::print("{}\n\n", failure);
    failed = failed || !failures.empty();
  }
  return failed ? 1 : 0;
}

int parse(const Command& /*command*/, const Settings& settings) {
  std::vector<std::filesystem::path> files;
  if (settings.given("--tool-parser-plugin")) files.emplace_back(settings.text("--tool-parser-plugin"));
  const std::vector<chat::Dialect> plugins = chat::read_dialect_files(files);
  std::string name = settings.text("--dialect");
  if (settings.on("--round-trip")) {
    if (!name.empty()) return check_round_trips({&chat::dialect_named(name, "--dialect", plugins), 1});
    return check_round_trips(plugins.empty() ? chat::dialects() : plugins);
  }
  if (name.empty() && plugins.size() == 1) name = plugins[0].name;
  if (name.empty()) throw UsageError("--dialect is required, such as gemma4, harmony, qwen3_coder or hermes");
  chat::ParseOptions options{.dialect = name,
                             .starts_in_reasoning = settings.text("--starts-in") == "reasoning",
                             .cut_by_length = settings.text("--finish") == "length",
                             .chunk = static_cast<size_t>(settings.size("--chunk")),
                             .plugins = plugins};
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
          {"--tool-parser-plugin --reasoning-parser-plugin", kText, "", "A YAML file of more dialects."},
          {"--round-trip", kSwitch, "",
           "Reads no input, and checks that turns written in the dialect, or in each of the file's, parse "
           "back."},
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
