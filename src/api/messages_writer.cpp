#include <fmt/core.h>

#include <set>
#include <utility>

#include "api/builtin_tools.h"
#include "api/messages.h"

namespace sluice::api {
namespace {

// A placeholder that clients send back. The reasoning is always in the block, whatever `display` says.
constexpr std::string_view kSignature = "c2x1aWNl";

using Toolsets = std::set<std::string, std::less<>>;

json::object stop_members(const Choice& choice) {
  const Finished& finished = *choice.finished;
  json::object members{{"stop_reason", "max_tokens"}, {"stop_sequence", nullptr}};
  if (finished.reason == FinishReason::kToolCalls) members["stop_reason"] = "tool_use";
  if (finished.reason == FinishReason::kStop) members["stop_reason"] = "end_turn";
  if (const auto* stop = std::get_if<std::string>(&finished.stop_reason);
      stop != nullptr && finished.reason == FinishReason::kStop) {
    members["stop_reason"] = "stop_sequence";
    members["stop_sequence"] = *stop;
  }
  note_reasoning_cut(choice, members);
  return members;
}

// A call's arguments are spliced in as written, so that numbers keep every digit.
std::string block_text(const Block& block, const Toolsets& toolsets) {
  if (block.kind == Block::Kind::kText) return to_json({{"type", "text"}, {"text", block.text}});
  if (block.kind == Block::Kind::kReasoning) {
    return to_json({{"type", "thinking"},
                    {"thinking", block.text},
                    {"signature", block.text.empty() ? "" : kSignature}});
  }
  json::object call{{"type", "tool_use"}, {"id", block.call_id}, {"name", block.name}};
  const size_t split = block.name.find("__");
  if (split != std::string::npos && toolsets.contains(block.name.substr(0, split))) {
    call["toolset_name"] = block.name.substr(0, split);
    call["name"] = block.name.substr(split + 2);
  }
  std::string text = to_json(std::move(call));
  text.pop_back();
  return fmt::format(R"({},"input":{}}})", text, block.text.empty() ? "{}" : block.text);
}

class MessagesWriter final : public Writer {
 public:
  MessagesWriter(const Field& body, const Context& context)
      : Writer(body["stream"].boolean().value_or(false)),
        model_(context.model),
        counts_cache_creation_(context.prompt_tokens_details) {
    for (const Field& tool : body["tools"].items()) {
      if (const std::string_view name = toolset_name(tool["type"].text()); !name.empty())
        toolsets_.emplace(name);
    }
  }

  std::string_view id() const override { return id_; }

  void keep_alive() override {
    send_start();
    send_event({{"type", "ping"}});
  }

  // `input` must be an object, which a client would run, so a truncated call is left out.
  std::string whole() const override {
    const Choice& choice = choices().front();
    json::object reply = message();
    for (auto& member : stop_members(choice)) reply[member.key()] = std::move(member.value());
    if (!kv_transfer_params.is_null()) reply["kv_transfer_params"] = kv_transfer_params;
    std::string content;
    for (const Block& block : choice.blocks) {
      if (!block.truncated) content += (content.empty() ? "" : ",") + block_text(block, toolsets_);
    }
    std::string text = to_json(std::move(reply));
    text.pop_back();
    return fmt::format(R"({},"content":[{}]}})", text, content);
  }

 private:
  json::object usage_object() const {
    const int64_t created = counts_cache_creation_ ? usage().cache_creation : 0;
    return {{"input_tokens", usage().prompt - usage().cached - created},
            {"cache_creation_input_tokens", created},
            {"cache_read_input_tokens", usage().cached},
            {"output_tokens", usage().output},
            {"output_tokens_details", json::object{{"thinking_tokens", usage().reasoning}}}};
  }

  json::object message() const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr},
            {"usage", usage_object()}};
  }

  // The start waits for the first output, which tells how much of the prompt was cached.
  void before_output(const Choice& /*choice*/, const RequestOutput& /*output*/) override { send_start(); }

  void send_start() {
    if (std::exchange(has_started_, true)) return;
    json::object start = message();
    start["usage"].get_object()["output_tokens"] = 0;
    start["content"] = json::array();
    send_event({{"type", "message_start"}, {"message", std::move(start)}});
  }

  void begin_event(std::string_view type, const Choice& choice) {
    stream_ +=
        fmt::format("event: {0}\ndata: {{\"type\":\"{0}\",\"index\":{1}", type, choice.blocks.size() - 1);
  }

  void on_open(const Choice& choice) override {
    begin_event("content_block_start", choice);
    stream_ += R"(,"content_block":)" + block_text(choice.blocks.back(), toolsets_) + "}\n\n";
  }

  void send_delta(const Choice& choice, std::string_view start, std::string_view text) {
    begin_event("content_block_delta", choice);
    stream_ += start;
    append_quoted(stream_, text);
    stream_ += "}}\n\n";
  }

  void on_delta(const Choice& choice, std::string_view text) override {
    const Block::Kind kind = choice.blocks.back().kind;
    send_delta(choice,
               kind == Block::Kind::kText        ? R"(,"delta":{"type":"text_delta","text":)"
               : kind == Block::Kind::kReasoning ? R"(,"delta":{"type":"thinking_delta","thinking":)"
                                                 : R"(,"delta":{"type":"input_json_delta","partial_json":)",
               text);
  }

  void on_close(const Choice& choice) override {
    if (choice.blocks.back().kind == Block::Kind::kReasoning) {
      send_delta(choice, R"(,"delta":{"type":"signature_delta","signature":)", kSignature);
    }
    begin_event("content_block_stop", choice);
    stream_ += "}\n\n";
  }

  void on_end() override {
    if (failure()) {
      send_event(error_body(Protocol::kAnthropic, *failure()));
      return;
    }
    send_event(
        {{"type", "message_delta"}, {"delta", stop_members(choices().front())}, {"usage", usage_object()}});
    send_event({{"type", "message_stop"}});
  }

  std::string id_ = "msg_" + random_id();
  std::string model_;
  bool counts_cache_creation_;  // only on request, since it takes those tokens out of `input_tokens`
  Toolsets toolsets_;
  bool has_started_ = false;
};

}  // namespace

std::unique_ptr<Writer> make_messages_writer(const Field& body, const Context& context) {
  return std::make_unique<MessagesWriter>(body, context);
}

}  // namespace sluice::api
