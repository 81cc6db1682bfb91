#include "api/chat_completions.h"

#include <fmt/core.h>

#include <set>

#include "api/builtin_tools.h"
#include "api/choices_writer.h"
#include "api/parameters.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

ToolCall read_call(const Field& call) {
  const Field function = call["function"].or_else(call["custom"]).or_else(call);
  const Field arguments = function["arguments"].or_else(function["input"]);
  std::string text =
      !arguments || arguments.is_string() ? std::string(arguments.text()) : to_json(arguments.value());
  return {std::string(call["id"].text()), std::string(function["name"].text()),
          call["custom"] ? custom_arguments(text) : std::move(text)};
}

// A role of the model's own, such as Granite's `document`, goes to a template that names it. Other templates
// would drop the message, so they get a user's turn that starts with the role.
void keep_unknown_role(std::string_view role, std::string_view chat_template, Message& message) {
  if (message.role != Role::kUser || role == "user" || role == "User" || role == "human") return;
  if (chat_template.find(fmt::format("'{}'", role)) != std::string_view::npos ||
      chat_template.find(fmt::format("\"{}\"", role)) != std::string_view::npos) {
    message.template_role = role;
  } else {
    message.content.insert(0, fmt::format("{}: ", role));
  }
}

Message read_message(const Field& field, std::string_view chat_template, std::vector<Image>* images) {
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
  keep_unknown_role(field["role"].text(), chat_template, message);
  return message;
}

std::vector<std::string> chosen_names(const Field& choice) {
  const Field name = choice["function"].or_else(choice["custom"]).or_else(choice)["name"];
  return {std::string(name.or_else(choice["type"]).text())};
}

class ChatWriter final : public ChoicesWriter {
 public:
  // `echoes` has what goes before each prompt's replies.
  ChatWriter(const Field& body, const Context& context, std::vector<std::string> echoes)
      : ChoicesWriter(body, context, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        echoes_(std::move(echoes)) {
    wants_logprobs_ = body["logprobs"].boolean().value_or(false);
    read_message_fields(body);
  }

  // For a generate request.
  ChatWriter(const Field& body, const Context& context)
      : ChoicesWriter(body, context, {"", "generate", "generate.chunk", "request_id", "derender"}),
        echoes_(1) {
    const Field sampling = body["sampling_params"];
    const Field chat = body["parse_context"];
    lists_tokens_ = !sampling["logprob_token_ids"].items().empty();
    wants_token_ids_ = true;
    wants_logprobs_ = sampling["logprobs"] || lists_tokens_;
    wants_prompt_logprobs_ = static_cast<bool>(sampling["prompt_logprobs"]);
    prompt_logprob_start_ = sampling["prompt_logprob_start"].integer(0).value_or(0);
    tokens_as_ids_ = chat["return_tokens_as_token_ids"].boolean().value_or(tokens_as_ids_);
    read_message_fields(chat);
  }

 private:
  void read_message_fields(const Field& body) {
    if (!body["include_reasoning"].boolean().value_or(true)) drop_reasoning();
    for (const Field& tool : body["tools"].items()) {
      if (tool["type"].text() == "custom") custom_tools_.emplace(tool["custom"]["name"].text());
    }
  }

  json::object full_choice(const Choice& choice) const override {
    json::array calls;
    for (const Block& block : choice.blocks) {
      if (block.kind == Block::Kind::kCall) calls.push_back(call_object(block));
    }
    const std::string content = echo(choice) + choice.joined(Block::Kind::kText);
    const std::string reasoning = choice.joined(Block::Kind::kReasoning);
    json::object message{{"role", "assistant"},    {"content", content}, {"refusal", nullptr},
                         {"annotations", nullptr}, {"audio", nullptr},   {"function_call", nullptr},
                         {"reasoning", nullptr}};
    if (content.empty() && !calls.empty()) message["content"] = nullptr;
    if (!reasoning.empty()) message["reasoning"] = reasoning;
    if (!calls.empty()) message["tool_calls"] = std::move(calls);
    json::object members{{"message", std::move(message)}, {"logprobs", nullptr}};
    if (prompts().size() == 1) return members;
    if (wants_prompt_logprobs_) members["prompt_logprobs"] = prompt_logprobs(choice);
    if (wants_token_ids_) members["prompt_token_ids"] = id_array(prompt_of(choice).tokens);
    return members;
  }

  void add_members(json::object& reply) const override {
    reply.insert({{"prompt_logprobs", nullptr}, {"prompt_token_ids", nullptr}, {"prompt_text", nullptr}});
    if (prompts().size() > 1) return;
    if (wants_prompt_logprobs_) reply["prompt_logprobs"] = prompt_logprobs(choices().front());
    if (wants_token_ids_) reply["prompt_token_ids"] = id_array(prompts().front().tokens);
    const std::string& text = prompts().front().transcript.text;
    if (!text.empty()) reply["prompt_text"] = text;
  }

  json::value logprobs(const Choice& /*choice*/, std::span<const ScoredPosition> scores) override {
    return scored(scores);
  }

  json::value scored(std::span<const ScoredPosition> scores) const {
    return json::object{{"content", chat_logprobs(scores, token_form(), lists_tokens_)},
                        {"refusal", nullptr}};
  }

  const std::string& echo(const Choice& choice) const {
    return echoes_[&prompt_of(choice) - prompts().data()];
  }
  bool is_custom(const Block& block) const {
    return block.kind == Block::Kind::kCall && custom_tools_.contains(block.name);
  }

  json::object call_object(const Block& block) const {
    if (is_custom(block)) {
      return {{"id", block.call_id},
              {"type", "custom"},
              {"custom", {{"name", block.name}, {"input", custom_input(block.text)}}}};
    }
    return {{"id", block.call_id},
            {"type", "function"},
            {"function", {{"name", block.name}, {"arguments", block.text}}}};
  }

  void on_start() override { sent_role_.resize(choices().size()); }

  // The role chunk is delayed until the first token, because benchmarks measure TTFT at the first chunk.
  void before_output(const Choice& choice, const RequestOutput& output) override {
    if (!sent_role_[choice.index]) {
      sent_role_[choice.index] = true;
      std::string members;
      if (wants_token_ids_)
        members += R"(,"prompt_token_ids":)" + to_json(id_array(prompt_of(choice).tokens));
      if (const std::string& text = prompt_of(choice).transcript.text; !text.empty())
        append_quoted(members.append(R"(,"prompt_text":)"), text);
      send_opening(choice, R"("delta":)" + to_json({{"role", "assistant"}, {"content", echo(choice)}}),
                   members);
    }
    ChoicesWriter::before_output(choice, output);
  }

  void on_open(const Choice& choice) override {
    const Block& block = choice.blocks.back();
    if (block.kind == Block::Kind::kCall && !is_custom(block)) send_call(choice, block);
  }

  // A custom tool's input is known only once its arguments have ended.
  void on_close(const Choice& choice) override {
    if (is_custom(choice.blocks.back())) send_call(choice, choice.blocks.back());
  }

  void send_call(const Choice& choice, const Block& block) {
    json::object call = call_object(block);
    call["index"] = block.call_index;
    json::array calls;
    calls.push_back(std::move(call));
    send_delta(choice, {{"tool_calls", std::move(calls)}});
  }

  void on_delta(const Choice& choice, std::string_view text) override {
    const Block& block = choice.blocks.back();
    if (is_custom(block)) return;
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

  std::vector<std::string> echoes_;
  std::set<std::string> custom_tools_;
  std::vector<bool> sent_role_;
};

Call read_chats(const Field& body, const std::vector<Field>& chats, const Context& context) {
  refuse_unsupported(body, {"audio"});
  for (const Field& modality : body["modalities"].items()) modality.required().one_of({"text"});
  Call call{read_parameters(body)};
  GenerateRequest& request = call.request;
  std::vector<std::string> echoes;
  for (const Field& messages : chats) {
    Conversation conversation =
        read_conversation(body, messages, context.takes_images, context.chat_template);
    const Message& last = conversation.messages.back();
    const bool echo = body["echo"].boolean().value_or(false) && last.role == Role::kAssistant;
    echoes.push_back(echo ? last.content : "");
    request.inputs.emplace_back(std::move(conversation));
  }
  call.writer = std::make_unique<ChatWriter>(body, context, std::move(echoes));
  request.n = body["n"].integer(1, limits::kChoices).value_or(1);
  request.wants_transcript = body["return_prompt_text"].boolean().value_or(false);
  request.sampling.max_tokens = body["max_tokens"].integer(1);
  if (const auto limit = body["max_completion_tokens"].integer(1)) request.sampling.max_tokens = limit;
  const int alternatives = body["top_logprobs"].integer(-1).value_or(0);
  if (body["logprobs"].boolean().value_or(false)) {
    request.sampling.logprobs = alternatives;
  } else if (alternatives != 0 || !request.sampling.logprob_token_ids.empty()) {
    body["logprobs"].refuse(
        fmt::format("true when {} is given", alternatives != 0 ? "top_logprobs" : "logprob_token_ids"));
  }
  return call;
}

}  // namespace

Conversation read_conversation(const Field& body, const Field& messages, bool takes_images,
                               std::string_view chat_template) {
  Conversation conversation;
  if (const std::string_view own = request_template(body); !own.empty()) chat_template = own;
  for (const Field& message : messages.required().items(limits::kMessages)) {
    conversation.messages.push_back(
        read_message(message, chat_template, takes_images ? &conversation.images : nullptr));
  }
  if (conversation.messages.empty()) messages.refuse("an array of at least one message");
  for (const Field& tool : body["tools"].items(limits::kTools)) {
    const std::string_view type = tool["type"].text();
    if (type.empty() || type == "function") {
      conversation.tools.push_back(read_tool(tool["function"].required(), "parameters"));
    } else if (type == "custom" && tool["custom"]) {
      conversation.tools.push_back(read_custom_tool(tool["custom"]));
    } else {
      tool.mark_left_out();
    }
  }
  refuse_unsupported(body, {"functions"});
  read_openai_tool_choice(body, conversation, chosen_names);
  read_template_fields(body, chat_template, conversation);
  return conversation;
}

Conversation read_chat_conversation(const Field& body, bool takes_images, std::string_view chat_template) {
  return read_conversation(body, body["messages"], takes_images, chat_template);
}

Call read_chat_completion(const Field& body, const Context& context) {
  return read_chats(body, {body["messages"]}, context);
}

std::unique_ptr<Writer> make_derender_writer(const Field& body, const Context& context) {
  return std::make_unique<ChatWriter>(body, context);
}

std::vector<Field> conversations_of(const Field& body, const Field& messages, size_t limit) {
  std::vector<Field> chats = messages.required().items(limit);
  if (chats.empty()) messages.refuse("an array of at least one conversation");
  // Each conversation has its own copy of these.
  constexpr size_t kMaxCopiedBytes = size_t{16} << 20;
  size_t shared_bytes = 0;
  for (const char* key : {"tools", "tool_choice", "documents", "chat_template", "chat_template_kwargs",
                          "reasoning", "reasoning_effort"})
    shared_bytes += to_json(body[key].value()).size();
  if (shared_bytes * (chats.size() - 1) > kMaxCopiedBytes)
    messages.refuse("fewer conversations, as each repeats the tools, documents and chat_template_kwargs");
  return chats;
}

Call read_chat_batch(const Field& body, const Context& context) {
  body["n"].integer(1, 1);
  if (body["stream"].boolean().value_or(false)) body["stream"].refuse("false in a batch");
  return read_chats(body, conversations_of(body, body["messages"], limits::kChoices), context);
}

}  // namespace sluice::api
