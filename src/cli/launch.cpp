// `sluice launch`: starts a coding agent against a running server. Settings go by variables and arguments, so
// none of the user's files is edited.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "api/field.h"
#include "cli/commands.h"
#include "net/http.h"

namespace sluice::cli {
namespace {

struct Target {
  std::string root;  // without /v1
  std::string key;
  std::string model;
  int context = 0;
  std::map<std::string, int> contexts;  // of every model there that can chat
};

struct Launch {
  std::vector<std::pair<std::string, std::string>> variables;
  std::vector<std::string> arguments;
};

// Another kind of server lists no tasks.
bool generates(const api::Field& card) {
  const api::Field tasks = card["supported_tasks"];
  return !tasks ||
         std::ranges::any_of(tasks.items(), [](const api::Field& task) { return task.text() == "generate"; });
}

// The one that was asked for, or else the first that can chat.
api::Field choose_card(const std::vector<api::Field>& cards, const Target& target) {
  const auto named =
      std::ranges::find_if(cards, [&](const api::Field& card) { return card["id"].text() == target.model; });
  if (named != cards.end()) return *named;
  // It may answer to any name (--any-model-name), and says so itself if it does not.
  const auto first = std::ranges::find_if(cards, generates);
  return first != cards.end() ? *first : cards.front();
}

Target ask_server(const Settings& settings) {
  Target target{settings.text("--url"), api_key(settings), settings.text("--model")};
  while (target.root.ends_with('/')) target.root.pop_back();
  if (target.root.ends_with("/v1")) target.root.resize(target.root.size() - 3);
  net::Response response;
  try {
    response = net::send({.url = target.root + "/v1/models", .bearer = target.key, .stall_seconds = 30});
  } catch (const net::ConnectionError& error) {
    throw std::runtime_error(fmt::format("no answer from {} ({}); start `sluice serve` first, or give --url",
                                         target.root, error.what()));
  }
  if (!response.ok())
    throw std::runtime_error(
        fmt::format("{} answered {}: {}", target.root, response.status, net::excerpt(response.body)));
  const json::value list = api::parse_json(response.body, "the list of models");
  const std::vector<api::Field> cards = api::Field(list)["data"].items();
  if (cards.empty()) throw std::runtime_error(target.root + " lists no model");
  const api::Field card = choose_card(cards, target);
  if (target.model.empty()) target.model = card["id"].text();
  const auto remember = [&](const api::Field& known) {
    const int context = *known["max_model_len"].required().integer(0);
    if (context > 0 && generates(known)) target.contexts.emplace(known["id"].text(), context);
    return context;
  };
  std::ranges::for_each(cards, remember);
  target.context = remember(card);
  if (target.context == 0 || !generates(card)) {
    throw std::runtime_error(fmt::format("the model {} at {} cannot chat{}", target.model, target.root,
                                         target.context == 0 ? "; the server's log has the cause" : ""));
  }
  // Every client insists on a key.
  if (target.key.empty()) target.key = "unused";
  return target;
}

// Clients set this much of the context aside for the reply.
int output_limit(int context) { return std::min(context / 4, 32000); }

Launch claude(const Target& target) {
  Launch launch{{{"ANTHROPIC_BASE_URL", target.root},
                 {"ANTHROPIC_AUTH_TOKEN", target.key},
                 {"ANTHROPIC_API_KEY", ""},
                 {"CLAUDE_CODE_MAX_CONTEXT_TOKENS", std::to_string(target.context)},
                 {"CLAUDE_CODE_MAX_OUTPUT_TOKENS", std::to_string(output_limit(target.context))},
                 {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"}}};
  for (const char* name :
       {"ANTHROPIC_MODEL", "ANTHROPIC_DEFAULT_HAIKU_MODEL", "ANTHROPIC_DEFAULT_SONNET_MODEL",
        "ANTHROPIC_DEFAULT_OPUS_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"}) {
    launch.variables.emplace_back(name, target.model);
  }
  return launch;
}

// Its values are TOML, which reads JSON's strings and numbers.
Launch codex(const Target& target) {
  const json::object values{{"model", target.model},
                            {"model_provider", "sluice"},
                            {"model_context_window", target.context},
                            {"model_providers.sluice.name", "sluice"},
                            {"model_providers.sluice.base_url", target.root + "/v1"},
                            {"model_providers.sluice.env_key", "SLUICE_API_KEY"},
                            {"model_providers.sluice.wire_api", "responses"}};
  Launch launch;
  launch.variables.emplace_back("SLUICE_API_KEY", target.key);
  for (const auto& entry : values) {
    launch.arguments.emplace_back("-c");
    launch.arguments.push_back(
        fmt::format("{}={}", std::string_view(entry.key()), api::to_json(entry.value())));
  }
  return launch;
}

Launch opencode(const Target& target) {
  json::object provider{{"npm", "@ai-sdk/openai-compatible"},
                        {"options", {{"baseURL", target.root + "/v1"}, {"apiKey", target.key}}}};
  std::map<std::string, int> contexts = target.contexts;
  contexts.emplace(target.model, target.context);
  json::object& models = provider["models"].emplace_object();
  for (const auto& [name, context] : contexts)
    models[name].emplace_object()["limit"] = {{"context", context}, {"output", output_limit(context)}};
  json::object config{{"model", "sluice/" + target.model}, {"small_model", "sluice/" + target.model}};
  config["provider"].emplace_object()["sluice"] = std::move(provider);
  return {
      {{"OPENCODE_CONFIG_CONTENT", api::to_json(std::move(config))}, {"OPENCODE_DISABLE_MODELS_FETCH", "1"}}};
}

int launch(const Command& /*command*/, const Settings& settings) {
  std::string client = settings.text("--client");
  if (client.empty()) throw UsageError("name a client: claude, codex or opencode");
  const Target target = ask_server(settings);
  Launch plan = client == "claude" ? claude(target) : client == "codex" ? codex(target) : opencode(target);
  for (const auto& [name, value] : plan.variables) setenv(name.c_str(), value.c_str(), 1);
  plan.arguments.insert(plan.arguments.end(), settings.rest().begin(), settings.rest().end());
  std::vector<char*> arguments = {client.data()};
  for (std::string& argument : plan.arguments) arguments.push_back(argument.data());
  arguments.push_back(nullptr);
  execvp(client.c_str(), arguments.data());
  throw std::runtime_error(
      fmt::format("cannot start {}: {}; install it, or put it on PATH", client, std::strerror(errno)));
}

}  // namespace

Subcommand launch_command() {
  FlagSection flags = connection_flags();
  flags.flags.push_back(
      {"--client", FlagType::kText, "", "The first bare argument sets it too.", "claude codex opencode"});
  return {{"launch",
           "Starts a coding agent against a running server. Arguments after -- go to the agent.",
           "--client",
           {flags},
           true},
          launch};
}

}  // namespace sluice::cli
