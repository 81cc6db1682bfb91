// Answers each JSON line on stdin with one on stdout. tests/e2e/support/probe.py describes the commands.
#include <boost/json/serialize.hpp>
#include <boost/json/value_from.hpp>
#include <ctime>
#include <iostream>
#include <random>

#include "chat/parse.h"
#include "chat/processor.h"
#include "chat/schema.h"
#include "text/template.h"
#include "text/utf8.h"

namespace sluice::chat {
namespace {

std::string text_of(const json::value& value, std::string_view key) {
  return std::string(string_member(value, key));
}

json::array list_of(const json::value& value, std::string_view key) {
  const json::array* list = array_member(value, key);
  return list != nullptr ? *list : json::array();
}

Conversation read_conversation(const json::value& command) {
  Conversation conversation;
  for (const json::value& entry : list_of(command, "messages")) {
    const std::string role = text_of(entry, "role");
    Message message{.role = role == "system" ? Role::kSystem
                            : role == "user" ? Role::kUser
                            : role == "tool" ? Role::kTool
                                             : Role::kAssistant,
                    .content = text_of(entry, "content"),
                    .reasoning = text_of(entry, "reasoning"),
                    .tool_call_id = text_of(entry, "tool_call_id")};
    for (const json::value& call : list_of(entry, "tool_calls")) {
      message.tool_calls.push_back({text_of(call, "id"), text_of(call.at("function"), "name"),
                                    text_of(call.at("function"), "arguments")});
    }
    conversation.messages.push_back(std::move(message));
  }
  conversation.tools = read_tools(json::serialize(list_of(command, "tools")));
  for (Tool& tool : conversation.tools) tool.strict = member(command, "strict") != nullptr;
  for (const auto& [key, kind] : {std::pair{"input_lark", OutputFormat::Kind::kGrammar},
                                  std::pair{"input_regex", OutputFormat::Kind::kRegex}}) {
    if (member(command, key) != nullptr)
      conversation.tools.at(0).input_format = {kind, text_of(command, key)};
  }
  conversation.thinking.effort = text_of(command, "effort");
  if (member(command, "required") != nullptr) conversation.tool_choice.mode = ToolChoice::Mode::kRequired;
  conversation.continue_final_message = member(command, "continues") != nullptr;
  if (const json::value* template_kwargs = member(command, "switches"))
    conversation.template_kwargs = json::serialize(*template_kwargs);
  return conversation;
}

// Samples among the allowed tokens, favouring closing delimiters so that most replies end.
Token draw(const text::Tokenizer& tokenizer, std::span<const uint32_t> mask, std::mt19937& random) {
  std::vector<Token> allowed;
  std::vector<Token> closers;
  for (Token token = 0; token < tokenizer.size(); ++token) {
    if ((mask[token / 32] >> (token % 32) & 1) == 0) continue;
    allowed.push_back(token);
    if (tokenizer.bytes(token).find_first_of("\"'>]}),\n") != std::string_view::npos)
      closers.push_back(token);
  }
  if (allowed.empty()) throw std::runtime_error("the mask allows nothing");
  const std::vector<Token>& pool = !closers.empty() && random() % 2 == 0 ? closers : allowed;
  return pool[random() % pool.size()];
}

json::value generate(const Processor& processor, const json::value& command) {
  const Conversation conversation = read_conversation(command);
  Prompt prompt = processor.render(conversation);
  if (const json::value* reasoning = member(command, "starts_in_reasoning"))
    prompt.starts_in_reasoning = *reasoning == true;
  ReplyOptions options;
  if (member(command, "schema") != nullptr)
    options.format = {.kind = OutputFormat::Kind::kJsonSchema, .definition = text_of(command, "schema")};
  if (member(command, "structural_tag") != nullptr)
    options.format = {OutputFormat::Kind::kStructuralTag, text_of(command, "structural_tag")};
  const auto reply = processor.chat_reply(conversation, prompt, options);
  const json::array* given = array_member(command, "tokens");
  const size_t limit = given != nullptr ? given->size() : *count_member(command, "max_tokens");
  std::mt19937 random(count_member(command, "seed").value_or(0));
  std::vector<uint32_t> mask(processor.tokenizer().size() / 32 + 1);

  json::array refused;
  bool stopped = false;
  for (size_t i = 0; i < limit && !stopped; ++i) {
    if (!reply->mask(mask)) std::ranges::fill(mask, ~0U);

    const Token token =
        given != nullptr ? given->at(i).to_number<Token>() : draw(processor.tokenizer(), mask, random);
    if ((mask[token / 32] >> (token % 32) & 1) == 0) refused.push_back(i);
    stopped = reply->accept(token) == Verdict::kStop;
  }
  reply->finish(stopped ? FinishReason::kStop : FinishReason::kLength);
  return json::object{{"summary", summarize(reply->take_events())},
                      {"raw", text::to_valid_utf8(reply->raw())},
                      {"refused", refused}};
}

json::value answer(const json::value& command, std::optional<Processor>& processor) {
  const std::string_view verb = string_member(command, "do");
  if (verb == "template")
    return json::string(text::Template(text_of(command, "source")).render(text_of(command, "context")));
  if (verb == "load") {
    processor.emplace(read_assets(text_of(command, "folder")),
                      Options{.chat_template = text_of(command, "template"),
                              .tool_call_parser = text_of(command, "dialect")});
    return json::string(processor->dialect_name());
  }
  if (verb == "describe") return json::string(processor->describe());
  if (verb == "encode")
    return json::value_from(processor->tokenizer().encode(text_of(command, "text"), true));
  if (verb == "generate") return generate(*processor, command);
  if (verb == "harmony") return json::string(processor->harmony_input_messages(read_conversation(command)));
  const Conversation conversation = read_conversation(command);
  const std::clock_t start = std::clock();
  const Prompt prompt = processor->render(conversation);
  processor->chat_reply(conversation, prompt, {});
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  return json::object{{"text", prompt.text},
                      {"tokens", json::value_from(prompt.tokens)},
                      {"hints", json::value_from(prompt.snapshot_hints)},
                      {"starts_in_reasoning", prompt.starts_in_reasoning},
                      {"seconds", seconds}};
}

void serve() {
  std::optional<Processor> processor;
  for (std::string line; std::getline(std::cin, line);) {
    json::object reply;
    try {
      reply["result"] = answer(parse_json(line).value(), processor);
    } catch (const std::exception& error) {
      reply["error"] = error.what();
    }
    std::cout << reply << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace sluice::chat

int main() try { sluice::chat::serve(); } catch (...) {
  return 1;
}
