#include <fmt/core.h>

#include <set>

#include "api/hosted_tools.h"
#include "api/parameters.h"
#include "api/response_items.h"
#include "api/responses.h"
#include "base/limits.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

StoredResponse find_or_refuse(const ResponseFinder& find, std::string_view id, const Field& field) {
  std::optional<StoredResponse> stored = find(id);
  if (stored) return std::move(*stored);
  throw RequestError(field.path(),
                     fmt::format("{} is {}, which is not stored", field.path(), excerpt(field.text())),
                     ErrorKind::kNotFound);
}

json::array earlier_items(const Field& previous, const ResponseFinder& find) {
  const StoredResponse stored = find_or_refuse(find, previous.text(), previous);
  json::object response = parse_object(stored.response, "a stored response");
  if (is_open_status(response["status"])) previous.refuse("a response that has ended");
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
  if (choice["type"].text().starts_with("computer")) return {"computer"};
  return {flat_name(choice["namespace"].text(), name.text())};
}

}  // namespace

ResponseCall read_response(const Field& body, const Context& context, const ResponseFinder& find) {
  ResponseCall result;
  result.id = "resp_" + random_id();
  result.store = body["store"].boolean().value_or(true);
  result.background = body["background"].boolean().value_or(false);
  if (result.background && !result.store) body["store"].refuse("true with background");
  if (const Field id = body["conversation"]) id.refuse("left out; use previous_response_id");
  refuse_unsupported(body, {"prompt"});
  if (!context.hosted_tools.empty()) result.tool_headers = read_tool_headers(body["tools"]);

  ItemReader reader(context);
  reader.read_tools(body["tools"], false);
  if (const Field text = body["instructions"]; !text.text().empty())
    reader.add(Role::kSystem, std::string(text.text()));
  const Field previous = body["previous_response_id"];
  const Field messages = body["previous_input_messages"];
  if (previous && !messages.items().empty()) previous.refuse("left out with previous_input_messages");
  json::array items = previous ? earlier_items(previous, find) : items_of_messages(messages);
  for (const json::value& item : items) reader.read_item(Field(item, previous.or_else(messages).path()));
  const Field input = body["input"];
  ReferencedItems referenced(find);
  if (input.is_string() && !(input.text().empty() && !previous && !items.empty())) {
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
  read_template_fields(body, context.chat_template, reader.conversation);
  if (!reader.effort.empty()) reader.conversation.thinking.effort = reader.effort;

  GenerateRequest request = read_parameters(body);
  request.inputs.emplace_back(std::move(reader.conversation));
  request.sampling.max_tokens = body["max_output_tokens"].integer(1);
  if (body["prompt_cache_options"]["prewarm"].boolean().value_or(false)) request.sampling.max_tokens = 0;
  request.max_tool_calls = body["max_tool_calls"].integer(0);
  request.wants_transcript = body["enable_response_messages"].boolean().value_or(false);
  if (body["truncation"].one_of({"auto", "disabled"}) == "auto") request.truncation.tokens = -1;
  read_response_format(body["text"]["format"], request.format);
  if (reader.format) request.format = std::move(*reader.format);
  request.sampling.logprobs = read_response_logprobs(body);
  if (request.sampling.logprobs) request.stream_interval = 1;  // so that each piece of text gets its own
  result.call = {std::move(request),
                 make_response_writer(body, context, result.id, std::move(reader.client_tools))};
  return result;
}

}  // namespace sluice::api
