#include <fmt/core.h>

#include <set>

#include "api/hosted_tools.h"
#include "api/parameters.h"
#include "api/responses.h"
#include "base/limits.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

constexpr std::string_view kCustomToolSchema =
    R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"],"additionalProperties":false})";

// "functions" is the namespace of every tool that names none.
std::string flat_name(std::string_view tool_namespace, std::string_view name) {
  return tool_namespace.empty() || tool_namespace == "functions"
             ? std::string(name)
             : fmt::format("{}__{}", tool_namespace, name);
}

Tool read_custom_tool(const Field& definition) {
  Tool tool = read_tool(definition, "parameters");
  tool.parameters = kCustomToolSchema;
  append_line(tool.description, "Give the raw text as `input`.");
  if (const Field grammar = definition["format"]["definition"]) {
    append_line(tool.description, fmt::format("It must match this {} grammar:\n{}",
                                              definition["format"]["syntax"].text(), grammar.text()));
  }
  return tool;
}

class ConversationReader {
 public:
  explicit ConversationReader(const Context& context) : context_(context) {}

  Conversation conversation;
  ClientTools client_tools;

  // Returns the definitions of deferred tools. Tools that OpenAI's servers would run are left out, unless
  // this one can run them.
  std::string read_tools(const Field& list, bool deferred, std::string_view tool_namespace = {}) {
    std::string definitions;
    for (const Field& definition : list.items(limits::kTools)) {
      const std::string_view type = definition["type"].required().text();
      if (type == "namespace") {
        const Field name = definition["name"].required();
        if (name.text().size() > limits::kNamespaceBytes)
          name.refuse(fmt::format("within the limit of {} bytes", limits::kNamespaceBytes));
        append_line(definitions, read_tools(definition["tools"], deferred, name.text()));
      } else if (type == "function" || type == "custom" ||
                 (type == "tool_search" && definition["parameters"])) {
        append_line(definitions, add_tool(definition, deferred, tool_namespace));
      } else {
        for (Tool& tool : read_hosted_tools(definition, context_.hosted_tools)) {
          if (client_tools.emplace(tool.name, ClientTool{ClientTool::Kind::kHosted}).second)
            conversation.tools.push_back(std::move(tool));
        }
      }
    }
    if (conversation.tools.size() > limits::kTools)
      list.refuse(fmt::format("within the limit of {} tools", limits::kTools));
    return definitions;
  }

  void read_item(const Field& item) {
    const std::string_view type = item["type"].text();
    if (type.empty() || type == "message") {
      read_message(item);
    } else if (type == "reasoning") {
      const std::string text = read_content(item["content"]);
      const std::string summary = read_content(item["summary"]);
      if (!text.empty() || !summary.empty()) assistant().reasoning += text.empty() ? summary : text;
    } else if (type == "additional_tools") {
      const bool deferred =
          !conversation.messages.empty() && conversation.messages.back().role != Role::kSystem;
      if (std::string text = read_tools(item["tools"], deferred); !text.empty())
        add(Role::kDeveloper, std::move(text));
    } else if (type == "tool_search_output") {
      const std::string text = read_tools(item["tools"], true);
      add(Role::kTool, text.empty() ? "No new tools were found." : text).tool_call_id =
          item["call_id"].text();
    } else if (type.ends_with("_call_output")) {
      const Field output = item["output"];
      add(Role::kTool, output.is_object() ? to_json(output.value()) : read_content(output, images()))
          .tool_call_id = item["call_id"].or_else(item["id"]).text();
    } else if (std::optional<HostedCall> hosted = read_hosted_call(item)) {
      assistant().tool_calls.push_back(hosted->call);
      add(Role::kTool, std::move(hosted->result)).tool_call_id = hosted->call.id;
    } else if (type.ends_with("_call") && item["call_id"]) {
      assistant().tool_calls.push_back(read_call(item, type));
    } else {
      append_line(assistant().content, fmt::format("[{} omitted]", type.substr(0, 64)));
    }
  }

  Message& add(Role role, std::string content) {
    return conversation.messages.emplace_back(Message{role, std::move(content)});
  }

 private:
  std::string add_tool(const Field& definition, bool deferred, std::string_view tool_namespace) {
    const std::string_view type = definition["type"].text();
    Tool tool;
    ClientTool::Kind kind = ClientTool::Kind::kFunction;
    if (type == "custom") {
      tool = read_custom_tool(definition);
      kind = ClientTool::Kind::kCustom;
    } else if (type == "tool_search") {
      tool = {"tool_search", std::string(definition["description"].text()),
              definition["parameters"].object_text()};
      kind = ClientTool::Kind::kSearch;
    } else {
      tool = read_tool(definition["function"].or_else(definition), "parameters");
    }
    ClientTool known{kind, tool.name, std::string(tool_namespace)};
    tool.name = flat_name(tool_namespace, tool.name);
    tool.deferred = deferred;
    if (client_tools.emplace(tool.name, std::move(known)).second) conversation.tools.push_back(tool);
    return deferred ? tool_definition(tool) : "";
  }

  std::vector<Image>* images() { return context_.takes_images ? &conversation.images : nullptr; }

  // The items of one turn make one message.
  Message& assistant() {
    const bool in_turn =
        !conversation.messages.empty() && conversation.messages.back().role == Role::kAssistant;
    return in_turn ? conversation.messages.back() : add(Role::kAssistant, "");
  }

  void read_message(const Field& item) {
    const std::string_view role =
        item["role"].required().one_of({"user", "assistant", "system", "developer"});
    std::string content = read_content(item["content"], role == "assistant" ? nullptr : images());
    if (role == "assistant") {
      append_line(assistant().content, content);
    } else {
      add(role == "user"     ? Role::kUser
          : role == "system" ? Role::kSystem
                             : Role::kDeveloper,
          std::move(content));
    }
  }

  static ToolCall read_call(const Field& item, std::string_view type) {
    const std::string_view name = item["name"] ? item["name"].text() : type.substr(0, type.rfind("_call"));
    ToolCall call{std::string(item["call_id"].text()), flat_name(item["namespace"].text(), name)};
    const Field arguments = item["arguments"].or_else(item["action"]).or_else(item["operation"]);
    if (type == "custom_tool_call") {
      call.arguments = to_json(json::object{{"input", item["input"].text()}});
    } else if (arguments) {
      call.arguments = arguments.is_string() ? arguments.text() : to_json(arguments.value());
    }
    return call;
  }

  const Context& context_;
};

StoredResponse find_or_refuse(const ResponseFinder& find, std::string_view id, const Field& field) {
  std::optional<StoredResponse> stored = find(id);
  if (stored) return std::move(*stored);
  throw RequestError(field.path(),
                     fmt::format("{} is {}, which is not stored", field.path(), excerpt(field.text())),
                     ErrorKind::kNotFound);
}

json::array earlier_items(const Field& previous, const ResponseFinder& find) {
  if (!previous) return {};
  const StoredResponse stored = find_or_refuse(find, previous.text(), previous);
  json::object response = parse_object(stored.response, "a stored response");
  if (response["status"] == "in_progress") previous.refuse("a response that has ended");
  json::array items = std::move(parse_json(stored.input, "a stored input").as_array());
  for (json::value& item : response["output"].as_array()) items.push_back(std::move(item));
  return items;
}

bool is_reference(const Field& item) {
  return item["type"] ? item["type"].text() == "item_reference" : item["id"] && !item["role"];
}

// Each stored response is read once and each item can be referenced once, so that a small request cannot
// expand into a huge one.
class ReferencedItems {
 public:
  explicit ReferencedItems(const ResponseFinder& find) : find_(find) {}

  // An output item's id is KIND_RESPONSE_INDEX, so it says where the item is stored.
  json::value take(const Field& id) {
    const std::string_view text = id.required().text();
    const size_t start = text.find('_') + 1;
    const std::string response = "resp_" + std::string(text.substr(start, text.rfind('_') - start));
    if (responses_.insert(response).second) {
      json::object stored = parse_object(find_or_refuse(find_, response, id).response, "a stored response");
      for (json::value& item : stored["output"].as_array()) {
        std::string key(item.at("id").as_string());
        items_.emplace(std::move(key), std::move(item));
      }
    }
    auto found = items_.extract(std::string(text));
    if (!found) id.refuse("the id of a stored output item that no earlier reference names");
    return std::move(found.mapped());
  }

 private:
  const ResponseFinder& find_;
  std::set<std::string> responses_;
  std::map<std::string, json::value> items_;
};

std::vector<std::string> chosen_names(const Field& choice, std::span<const Tool> tools) {
  if (std::vector<std::string> names = chosen_hosted_tools(choice, tools); !names.empty()) return names;
  const Field name = choice["function"].or_else(choice)["name"].or_else(choice["type"]);
  return {flat_name(choice["namespace"].text(), name.text())};
}

void refuse_unsupported_features(const Field& body) {
  if (const Field id = body["conversation"]) id.refuse("left out; use previous_response_id");
  refuse_unsupported(body, {"prompt"});
  constexpr std::string_view kNoLogprobs = ", as only the two completions routes give logprobs";
  if (body["top_logprobs"].integer(0) > 0) body["top_logprobs"].refuse(fmt::format("0{}", kNoLogprobs));
  for (const Field& wanted : body["include"].items()) {
    if (wanted.required().text() == "message.output_text.logprobs")
      wanted.refuse(fmt::format("left out{}", kNoLogprobs));
  }
}

}  // namespace

ResponseCall read_response(const Field& body, const Context& context, const ResponseFinder& find) {
  ResponseCall result;
  result.id = "resp_" + random_id();
  result.store = body["store"].boolean().value_or(true);
  result.background = body["background"].boolean().value_or(false);
  if (result.background && !result.store) body["store"].refuse("true with background");
  refuse_unsupported_features(body);

  ConversationReader reader(context);
  reader.read_tools(body["tools"], false);
  if (const Field text = body["instructions"]; !text.text().empty())
    reader.add(Role::kSystem, std::string(text.text()));
  json::array items = earlier_items(body["previous_response_id"], find);
  for (const json::value& item : items) reader.read_item(Field(item, "previous_response_id"));
  const Field input = body["input"];
  ReferencedItems referenced(find);
  if (input.is_string()) {
    reader.add(Role::kUser, std::string(input.text()));
    items.push_back({{"type", "message"}, {"role", "user"}, {"content", input.value()}});
  }
  for (const Field& item : input.is_string() ? std::vector<Field>() : input.items(limits::kMessages)) {
    if (is_reference(item)) {
      reader.read_item(Field(items.emplace_back(referenced.take(item["id"])), item.path()));
      continue;
    }
    reader.read_item(item);
    if (result.store) items.push_back(item.value());
  }
  if (reader.conversation.messages.empty()) input.refuse("text or at least one item");
  if (result.store) result.input = to_json(std::move(items));
  read_openai_tool_choice(body, reader.conversation, [&](const Field& choice) {
    return chosen_names(choice, reader.conversation.tools);
  });
  read_template_fields(body, reader.conversation);

  GenerateRequest request = read_parameters(body);
  request.inputs.emplace_back(std::move(reader.conversation));
  request.sampling.max_tokens = body["max_output_tokens"].integer(1);
  if (body["prompt_cache_options"]["prewarm"].boolean().value_or(false)) request.sampling.max_tokens = 0;
  request.max_tool_calls = body["max_tool_calls"].integer(0);
  request.wants_transcript = body["enable_response_messages"].boolean().value_or(false);
  if (body["truncation"].one_of({"auto", "disabled"}) == "auto") request.truncation.tokens = -1;
  read_response_format(body["text"]["format"], request.format);
  result.call = {std::move(request),
                 make_response_writer(body, context, result.id, std::move(reader.client_tools))};
  return result;
}

}  // namespace sluice::api
