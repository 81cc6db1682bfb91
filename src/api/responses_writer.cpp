#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "api/builtin_tools.h"
#include "api/choices_writer.h"
#include "api/hosted_tools.h"
#include "api/responses.h"

namespace sluice::api {
namespace {

using Kind = Block::Kind;

// The request fields that a response echoes, with their defaults.
json::object echoed_fields(const Field& body) {
  // Nothing else validates these, and echoing a wrong type would make the response invalid.
  for (const char* key : {"prompt_cache_key", "safety_identifier", "user"}) body[key].text();
  body["metadata"].object_text();
  json::object fields{{"background", false},
                      {"instructions", nullptr},
                      {"max_output_tokens", nullptr},
                      {"max_tool_calls", nullptr},
                      {"metadata", json::object()},
                      {"parallel_tool_calls", true},
                      {"previous_response_id", nullptr},
                      {"prompt_cache_key", nullptr},
                      {"reasoning", nullptr},
                      {"safety_identifier", nullptr},
                      {"store", true},
                      {"temperature", nullptr},
                      {"text", json::object{{"format", json::object{{"type", "text"}}}}},
                      {"tool_choice", "auto"},
                      {"tools", json::array()},
                      {"top_logprobs", nullptr},
                      {"top_p", nullptr},
                      {"truncation", "disabled"},
                      {"user", nullptr}};
  for (auto& field : fields) {
    const Field given = body[field.key()];
    if (!given) continue;
    // A number or a boolean may have come in another form.
    if (field.value().is_bool()) {
      field.value() = *given.boolean();
    } else if (field.key().starts_with("max_") || field.key() == "top_logprobs") {
      field.value() = *given.integer();
    } else {
      field.value() =
          field.key() == "temperature" || field.key() == "top_p" ? given.numeric() : given.value();
    }
  }
  // The response is stored, and these are secrets.
  for (json::value& tool : fields["tools"].as_array()) {
    for (const char* key : {"headers", "authorization"}) tool.as_object().stable_erase(key);
  }
  return fields;
}

json::array list_of(json::value item) {
  json::array list;
  list.push_back(std::move(item));
  return list;
}

json::value transcript_messages(const Transcript& transcript, std::span<const int32_t> tokens) {
  if (!transcript.harmony_messages.empty()) return parse_json(transcript.harmony_messages, "the messages");
  return list_of(
      {{"type", "raw_message_tokens"}, {"message", transcript.text}, {"tokens", id_array(tokens)}});
}

class ResponseWriter final : public Writer {
 public:
  // A background response is always streamed too, because a client may attach to it later.
  ResponseWriter(const Field& body, const Context& context, std::string id, ClientTools tools)
      : Writer(body["stream"].boolean().value_or(false) || body["background"].boolean().value_or(false)),
        id_(std::move(id)),
        model_(context.model),
        echoed_(echoed_fields(body)),
        tools_(std::move(tools)),
        wants_messages_(body["enable_response_messages"].boolean().value_or(false)),
        wants_logprobs_(read_response_logprobs(body).has_value()),
        wants_metrics_(context.per_request_metrics),
        tokens_as_ids_(context.tokens_as_ids),
        is_background_(echoed_["background"] == true) {
    if (wants_logprobs_) align_scores();
    if (!body["include_reasoning"].boolean().value_or(true)) drop_reasoning();
  }

  // Codex's idle timeout ignores SSE comments, and the `openai` package rejects `ping` events.
  void keep_alive() override { emit("keepalive", {}); }

  std::string whole() const override { return to_json(response()); }

 private:
  const Choice& choice() const { return choices().front(); }

  std::string_view status() const {
    if (!choice().finished) return is_background_ && !has_begun() ? "queued" : "in_progress";
    switch (choice().finished->reason) {
      case FinishReason::kStop:
      case FinishReason::kToolCalls:
        return "completed";
      case FinishReason::kCancelled:
        return "cancelled";
      case FinishReason::kFailed:
        return "failed";
      default:
        return "incomplete";
    }
  }

  json::object response() const {
    json::array output;
    for (size_t index = 0; index < choice().blocks.size(); ++index) output.push_back(item(index));
    json::object reply{{"id", id_},
                       {"object", "response"},
                       {"created_at", created_},
                       {"completed_at", nullptr},
                       {"model", model_},
                       {"status", status()},
                       {"output", std::move(output)},
                       {"error", nullptr},
                       {"incomplete_details", nullptr},
                       {"usage", nullptr}};
    reply.insert(echoed_.begin(), echoed_.end());
    if (wants_messages_) reply.insert({{"input_messages", nullptr}, {"output_messages", nullptr}});
    if (!choice().finished) return reply;
    if (!ended_) ended_ = unix_seconds();
    if (status() == "completed") reply["completed_at"] = *ended_;
    if (failure())
      reply["error"] = {{"code", failure()->status < 500 ? "invalid_prompt" : "server_error"},
                        {"message", failure()->message}};
    if (status() == "incomplete") reply["incomplete_details"] = json::object{{"reason", "max_output_tokens"}};
    reply["usage"] = {{"input_tokens", usage().prompt},
                      {"input_tokens_details",
                       {{"cached_tokens", usage().cached}, {"cache_write_tokens", usage().cache_creation}}},
                      {"output_tokens", usage().output},
                      {"output_tokens_details", json::object{{"reasoning_tokens", usage().reasoning}}},
                      {"total_tokens", usage().prompt + usage().output}};
    note_reasoning_cut(choice(), reply);
    if (!kv_transfer_params.is_null()) reply["kv_transfer_params"] = kv_transfer_params;
    if (wants_metrics_) reply["metrics"] = request_metrics();
    if (wants_messages_) {
      reply["input_messages"] = transcript_messages(prompts().front().transcript, prompts().front().tokens);
      reply["output_messages"] = transcript_messages(choice().transcript, choice().tokens);
    }
    return reply;
  }

  // Of the block's tokens from its `first` on.
  json::array logprobs(const Block& block, size_t first = 0) const {
    std::vector<ScoredPosition> scores;
    for (const size_t index : std::span(block.scores).subspan(first))
      scores.push_back(choice().scores[index]);
    return chat_logprobs(scores, tokens_as_ids_ ? TokenForm::kId : TokenForm::kText);
  }

  json::object content_part(const Block& block) const {
    if (block.kind == Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", json::array()},
            {"logprobs", logprobs(block)}};
  }

  ClientTool client_tool(const Block& block) const {
    const auto found = tools_.find(block.name);
    return found != tools_.end() ? found->second : ClientTool{ClientTool::Kind::kFunction, block.name};
  }

  std::string item_id(size_t index) const {
    const Kind kind = choice().blocks[index].kind;
    return fmt::format("{}_{}_{}",
                       kind == Kind::kText        ? "msg"
                       : kind == Kind::kReasoning ? "rs"
                                                  : "fc",
                       std::string_view(id_).substr(id_.find('_') + 1), index);
  }

  json::object item(size_t index) const {
    const Block& block = choice().blocks[index];
    const bool last = index + 1 == choice().blocks.size();
    const bool open = last && choice().block_open;
    const bool stopped_early = last && choice().finished && status() != "completed";
    const bool truncated = block.kind == Kind::kCall ? block.truncated : stopped_early;
    json::object item{{"id", item_id(index)},
                      {"status", open        ? "in_progress"
                                 : truncated ? "incomplete"
                                             : "completed"}};
    if (block.kind == Kind::kCall) {
      add_call(block, item);
      return item;
    }
    item["content"] = block.text.empty() ? json::array() : list_of(content_part(block));
    if (block.kind == Kind::kText) {
      item.insert({{"type", "message"}, {"role", "assistant"}});
    } else {
      item.insert({{"type", "reasoning"}, {"summary", json::array()}, {"encrypted_content", nullptr}});
    }
    return item;
  }

  void add_call(const Block& block, json::object& item) const {
    const ClientTool tool = client_tool(block);
    if (tool.kind == ClientTool::Kind::kHosted)
      return add_hosted_call(block, parsed_arguments(block.text), item);
    item["call_id"] = block.call_id;
    if (tool.kind == ClientTool::Kind::kBuiltin) {
      const json::object members = builtin_call(tool.builtin, parsed_arguments(block.text));
      item.insert(members.begin(), members.end());
      return;
    }
    item["name"] = tool.name;
    if (!tool.tool_namespace.empty()) item["namespace"] = tool.tool_namespace;
    if (tool.kind == ClientTool::Kind::kCustom) {
      item.insert({{"type", "custom_tool_call"}, {"input", custom_input(block.text)}});
    } else {
      item.insert({{"type", "function_call"}, {"arguments", block.text}});
    }
  }

  void emit(std::string_view type, const json::object& members) {
    json::object event{{"type", type}, {"sequence_number", sequence_++}};
    event.insert(members.begin(), members.end());
    send_event(event);
  }

  // An event about the last item's content.
  void emit_inner(std::string_view type, json::object members) {
    const size_t index = choice().blocks.size() - 1;
    members.insert({{"item_id", item_id(index)}, {"output_index", index}});
    if (choice().blocks.back().kind != Kind::kCall) members["content_index"] = 0;
    emit(type, members);
  }

  void emit_item(std::string_view type) {
    const size_t index = choice().blocks.size() - 1;
    emit(type, {{"output_index", index}, {"item", item(index)}});
  }

  void on_start() override {
    emit("response.created", {{"response", response()}});
    is_queued_ = is_background_;
    emit(is_queued_ ? "response.queued" : "response.in_progress", {{"response", response()}});
  }

  void before_output(const Choice& /*choice*/, const RequestOutput& /*output*/) override {
    if (std::exchange(is_queued_, false)) emit("response.in_progress", {{"response", response()}});
  }

  void on_open(const Choice& choice) override {
    const Block& block = choice.blocks.back();
    const size_t index = choice.blocks.size() - 1;
    emit_item("response.output_item.added");
    delta_start_.clear();
    sent_scores_ = 0;
    const bool call = block.kind == Kind::kCall;
    if (!call) emit_inner("response.content_part.added", {{"part", content_part(block)}});
    if (call && client_tool(block).kind == ClientTool::Kind::kHosted)
      emit_inner(fmt::format("response.{}.in_progress", hosted_item_type(block.name)), {});
    if (call && client_tool(block).kind != ClientTool::Kind::kFunction) return;
    delta_start_ = fmt::format(
        "event: response.{0}.delta\ndata: "
        "{{\"type\":\"response.{0}.delta\",\"item_id\":\"{1}\",\"output_index\":{2},{3}{4}"
        "\"sequence_number\":",
        call                        ? "function_call_arguments"
        : block.kind == Kind::kText ? "output_text"
                                    : "reasoning_text",
        item_id(index), index, call ? "" : R"("content_index":0,)",
        block.kind == Kind::kText && !wants_logprobs_ ? R"("logprobs":[],)" : "");
  }

  void on_delta(const Choice& choice, std::string_view text) override {
    if (delta_start_.empty()) return;
    stream_ += delta_start_;
    stream_ += std::to_string(sequence_++);
    if (const Block& block = choice.blocks.back(); wants_logprobs_ && block.kind == Kind::kText) {
      stream_ += R"(,"logprobs":)";
      append_json(stream_, logprobs(block, std::exchange(sent_scores_, block.scores.size())));
    }
    stream_ += R"(,"delta":)";
    append_quoted(stream_, text);
    stream_ += "}\n\n";
  }

  void on_close(const Choice& choice) override {
    const Block& block = choice.blocks.back();
    if (block.kind == Kind::kText) {
      emit_inner("response.output_text.done", {{"text", block.text}, {"logprobs", logprobs(block)}});
    } else if (block.kind == Kind::kReasoning) {
      emit_inner("response.reasoning_text.done", {{"text", block.text}});
    } else if (!block.truncated || client_tool(block).kind == ClientTool::Kind::kFunction) {
      close_call(block);
    }
    if (block.kind != Kind::kCall) emit_inner("response.content_part.done", {{"part", content_part(block)}});
    emit_item("response.output_item.done");
  }

  void close_call(const Block& block) {
    const ClientTool tool = client_tool(block);
    if (tool.kind == ClientTool::Kind::kFunction) {
      emit_inner("response.function_call_arguments.done", {{"name", tool.name}, {"arguments", block.text}});
    } else if (tool.kind == ClientTool::Kind::kCustom) {
      emit_inner("response.custom_tool_call_input.delta", {{"delta", custom_input(block.text)}});
      emit_inner("response.custom_tool_call_input.done", {{"input", custom_input(block.text)}});
    } else if (tool.kind == ClientTool::Kind::kHosted) {
      close_hosted_call(item(choice().blocks.size() - 1));
    }
  }

  void close_hosted_call(const json::object& call) {
    const std::string_view type = call.at("type").as_string();
    if (type == "code_interpreter_call") {
      emit_inner("response.code_interpreter_call_code.delta", {{"delta", call.at("code")}});
      emit_inner("response.code_interpreter_call_code.done", {{"code", call.at("code")}});
    } else if (type == "mcp_call") {
      emit_inner("response.mcp_call_arguments.delta", {{"delta", call.at("arguments")}});
      emit_inner("response.mcp_call_arguments.done", {{"arguments", call.at("arguments")}});
    }
    // Only this kind has an event for a failure.
    const bool failed = type == "mcp_call" && call.at("status") == "failed";
    emit_inner(fmt::format("response.{}.{}", type, failed ? "failed" : "completed"), {});
  }

  void on_end() override { emit(last_event_type(status()), {{"response", response()}}); }

  std::string id_;
  std::string model_;
  int64_t created_ = unix_seconds();
  mutable std::optional<int64_t> ended_;  // kept, so that the stored response equals the one that was sent
  json::object echoed_;
  ClientTools tools_;
  bool wants_messages_;
  bool wants_logprobs_;
  bool wants_metrics_;
  bool tokens_as_ids_;
  bool is_background_;
  bool is_queued_ = false;  // as far as the stream has told
  size_t sent_scores_ = 0;  // of the open item
  int64_t sequence_ = 0;
  std::string delta_start_;  // the prefix of the open item's delta events; empty if it has none
};

}  // namespace

std::optional<int> read_response_logprobs(const Field& body) {
  const int alternatives = body["top_logprobs"].integer(-1).value_or(0);
  bool is_included = !body["logprob_token_ids"].items().empty();
  for (const Field& wanted : body["include"].items())
    is_included |= wanted.required().text() == "message.output_text.logprobs";
  return is_included || alternatives != 0 ? std::optional(alternatives) : std::nullopt;
}

bool is_open_status(const json::value& status) { return status == "queued" || status == "in_progress"; }

// There is no event for a cancelled response.
std::string last_event_type(std::string_view status) {
  return fmt::format("response.{}", status == "cancelled" ? "incomplete" : status);
}

std::unique_ptr<Writer> make_response_writer(const Field& body, const Context& context, const std::string& id,
                                             ClientTools tools) {
  return std::make_unique<ResponseWriter>(body, context, id, std::move(tools));
}

}  // namespace sluice::api
