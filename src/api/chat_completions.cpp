#include "api/chat_completions.h"

#include <fmt/core.h>

#include "api/choices_writer.h"
#include "api/parameters.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

Role read_role(const Field& field) {
  const std::string_view role =
      field.required().one_of({"system", "developer", "user", "assistant", "tool", "function"});
  if (role == "system") return Role::kSystem;
  if (role == "developer") return Role::kDeveloper;
  if (role == "user") return Role::kUser;
  return role == "assistant" ? Role::kAssistant : Role::kTool;
}

ToolCall read_call(const Field& call) {
  const Field function = call["function"].or_else(call["custom"]).or_else(call);
  const Field arguments = function["arguments"].or_else(function["input"]);
  return {std::string(call["id"].text()), std::string(function["name"].text()),
          !arguments || arguments.is_string() ? std::string(arguments.text()) : to_json(arguments.value())};
}

Message read_message(const Field& field, std::vector<Image>* images) {
  Message message;
  message.role = read_role(field["role"]);
  message.name = field["name"].text();
  message.tool_call_id = field["tool_call_id"].text();
  message.reasoning = either_text(field["reasoning"], field["reasoning_content"]);
  const std::string_view refusal = field["refusal"].text();
  const Field content = field["content"];
  if (content.is_array()) {
    for (const Field& part : content.items(limits::kMessages)) {
      if (part.is_object() && part["type"].text() == "thinking") {
        append_line(message.reasoning, read_content(part["thinking"]));
      } else {
        append_part(message.content, part, message.role == Role::kAssistant ? nullptr : images);
      }
    }
  } else {
    message.content = content ? read_content(content) : refusal;
  }
  for (const Field& call : field["tool_calls"].items(limits::kTools))
    message.tool_calls.push_back(read_call(call.required()));
  if (const Field call = field["function_call"]) message.tool_calls.push_back(read_call(call));
  return message;
}

std::vector<std::string> chosen_names(const Field& choice) {
  const Field name = choice["function"].or_else(choice["custom"]).or_else(choice)["name"];
  return {std::string(name.or_else(choice["type"]).text())};
}

class ChatWriter final : public ChoicesWriter {
 public:
  ChatWriter(const Field& body, const Context& context, std::string echo)
      : ChoicesWriter(body, context, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        echo_(std::move(echo)),
        include_reasoning_(body["include_reasoning"].boolean().value_or(true)) {
    wants_logprobs_ = body["logprobs"].boolean().value_or(false);
  }

 private:
  json::object full_choice(const Choice& choice) const override {
    json::array calls;
    for (const Block& block : choice.blocks) {
      if (block.kind == Block::Kind::kCall) calls.push_back(call_object(block));
    }
    const std::string content = echo_ + choice.joined(Block::Kind::kText);
    const std::string reasoning = include_reasoning_ ? choice.joined(Block::Kind::kReasoning) : "";
    json::object message{
        {"role", "assistant"}, {"content", content}, {"refusal", nullptr}, {"reasoning", nullptr}};
    if (content.empty() && !calls.empty()) message["content"] = nullptr;
    if (!reasoning.empty()) message["reasoning"] = reasoning;
    if (!calls.empty()) message["tool_calls"] = std::move(calls);
    return {{"message", std::move(message)}, {"logprobs", wants_logprobs_ ? scored(choice.scores) : nullptr}};
  }

  void add_members(json::object& reply) const override {
    if (wants_prompt_logprobs_) reply["prompt_logprobs"] = prompt_logprobs(choices().front());
    if (wants_token_ids_) reply["prompt_token_ids"] = id_array(prompts().front().tokens);
    const std::string& text = prompts().front().transcript.text;
    if (!text.empty()) reply["prompt_text"] = text;
  }

  json::value logprobs(const Choice& /*choice*/, std::span<const ScoredPosition> scores) override {
    return scored(scores);
  }

  json::value scored(std::span<const ScoredPosition> scores) const {
    return json::object{{"content", chat_logprobs(scores, tokens_as_ids_)}, {"refusal", nullptr}};
  }

  static json::object call_object(const Block& block) {
    return {{"id", block.call_id},
            {"type", "function"},
            {"function", {{"name", block.name}, {"arguments", block.text}}}};
  }

  void on_start() override { sent_role_.resize(choices().size()); }

  // The role chunk is delayed until the first token, because benchmarks measure TTFT at the first chunk.
  void before_output(const Choice& choice, const RequestOutput& output) override {
    if (!sent_role_[choice.index]) {
      sent_role_[choice.index] = true;
      send_delta(choice, {{"role", "assistant"}, {"content", echo_}});
    }
    ChoicesWriter::before_output(choice, output);
  }

  void on_open(const Choice& choice) override {
    const Block& block = choice.blocks.back();
    if (block.kind != Block::Kind::kCall) return;
    json::object call = call_object(block);
    call["index"] = block.call_index;
    json::array calls;
    calls.push_back(std::move(call));
    send_delta(choice, {{"tool_calls", std::move(calls)}});
  }

  void on_delta(const Choice& choice, std::string_view text) override {
    const Block& block = choice.blocks.back();
    if (block.kind == Block::Kind::kReasoning && !include_reasoning_) return;
    const bool call = block.kind == Block::Kind::kCall;
    begin_chunk(choice);
    if (call) {
      stream_ +=
          fmt::format(R"("delta":{{"tool_calls":[{{"index":{},"function":{{"arguments":)", block.call_index);
    } else {
      stream_ += block.kind == Block::Kind::kText ? R"("delta":{"content":)" : R"("delta":{"reasoning":)";
    }
    append_quoted(stream_, text);
    stream_ += call ? "}}]}" : "}";
    end_chunk(choice);
  }

  void after_output(const Choice& choice) override {
    if (choice.finished || has_unsent_tokens()) send_delta(choice, {}, choice.finished.has_value());
  }

  void send_delta(const Choice& choice, json::object delta, bool last = false) {
    begin_chunk(choice);
    stream_ += R"("delta":)";
    append_json(stream_, std::move(delta));
    end_chunk(choice, last);
  }

  std::string echo_;
  bool include_reasoning_;
  std::vector<bool> sent_role_;
};

}  // namespace

Conversation read_chat_conversation(const Field& body, bool takes_images) {
  Conversation conversation;
  for (const Field& message : body["messages"].required().items(limits::kMessages)) {
    conversation.messages.push_back(read_message(message, takes_images ? &conversation.images : nullptr));
  }
  if (conversation.messages.empty()) body["messages"].refuse("an array of at least one message");
  for (const Field& tool : body["tools"].items(limits::kTools)) {
    const std::string_view type = tool["type"].text();
    if (type.empty() || type == "function") {
      conversation.tools.push_back(read_tool(tool["function"].required(), "parameters"));
    }
  }
  refuse_unsupported(body, {"functions"});
  read_openai_tool_choice(body, conversation, chosen_names);
  read_template_fields(body, conversation);
  return conversation;
}

Call read_chat_completion(const Field& body, const Context& context) {
  refuse_unsupported(body, {"audio"});
  for (const Field& modality : body["modalities"].items()) modality.required().one_of({"text"});
  Conversation conversation = read_chat_conversation(body, context.takes_images);
  const Message& last = conversation.messages.back();
  const bool echo = body["echo"].boolean().value_or(false) && last.role == Role::kAssistant;
  Call call{read_parameters(body), std::make_unique<ChatWriter>(body, context, echo ? last.content : "")};
  GenerateRequest& request = call.request;
  request.inputs.emplace_back(std::move(conversation));
  request.n = body["n"].integer(1, limits::kChoices).value_or(1);
  request.wants_transcript = body["return_prompt_text"].boolean().value_or(false);
  request.sampling.max_tokens = body["max_tokens"].integer(1);
  if (const auto limit = body["max_completion_tokens"].integer(1)) request.sampling.max_tokens = limit;
  const int alternatives = body["top_logprobs"].integer(0).value_or(0);
  if (body["logprobs"].boolean().value_or(false)) {
    request.sampling.logprobs = alternatives;
  } else if (alternatives > 0) {
    body["logprobs"].refuse("true when top_logprobs is given");
  }
  return call;
}

}  // namespace sluice::api
