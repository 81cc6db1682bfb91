// The subcommands that talk to a running server.
#include <fmt/core.h>

#include <cstdlib>
#include <iostream>

#include "cli/commands.h"
#include "client/chat.h"
#include "client/connection.h"

namespace sluice::cli {
namespace {

using enum FlagType;

constexpr Flag kApiKey{"--api-key", kText, "", "The server's key, in place of OPENAI_API_KEY."};
constexpr Flag kModel{"--model --model-name", kText, "",
                      "The model, in place of the first that the server lists for generating text."};

int chat(const Command& /*command*/, const Settings& settings) {
  client::ChatOptions options{settings.text("--url"), api_key(settings), settings.text("--model"),
                              settings.text("--system-prompt")};
  if (settings.given("--quick")) options.quick = settings.text("--quick");
  return client::run_chat(options, std::cin, std::cout, std::cerr);
}

int complete(const Command& /*command*/, const Settings& settings) {
  const client::Connection connection(settings.text("--url"), api_key(settings));
  json::object body{{"model", connection.choose_model(settings.text("--model"))}, {"stream", true}};
  if (settings.given("--max-tokens")) body["max_tokens"] = settings.integer("--max-tokens");
  const auto send = [&](const std::string& prompt) {
    body["prompt"] = prompt;
    connection.stream("/completions", body, [](const json::value& chunk) {
      client::print(std::cout, client::text_at(chunk, "/choices/0/text"));
    });
    std::cout << '\n';
  };
  if (settings.given("--quick")) {
    send(settings.text("--quick"));
    return 0;
  }
  for (std::string line; std::cerr << "> " && std::getline(std::cin, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty()) send(line);
  }
  return 0;
}

}  // namespace

FlagSection connection_flags() {
  return {"Flags",
          {
              {"--url --base-url", kText, "http://127.0.0.1:8000/v1", "The server."},
              kApiKey,
              kModel,
          }};
}

std::string api_key(const Settings& settings) {
  const char* variable = std::getenv("OPENAI_API_KEY");
  return settings.given("--api-key") || variable == nullptr ? settings.text("--api-key") : variable;
}

Subcommand chat_command() {
  FlagSection flags = connection_flags();
  flags.flags.push_back({"--system-prompt", kText, "", "The system message."});
  flags.flags.push_back({"--quick -q", kText, "", "Sends this one message, prints the reply and exits."});
  return {{"chat", "Talks to a running server in the terminal.", "", {flags}}, chat};
}

Subcommand complete_command() {
  FlagSection flags = connection_flags();
  flags.flags.push_back({"--max-tokens", kSize, "", "The most tokens in a completion.", "1"});
  flags.flags.push_back({"--quick -q", kText, "", "Completes this one prompt and exits."});
  return {{"complete", "Has a running server continue each line of standard input.", "", {flags}}, complete};
}

}  // namespace sluice::cli
