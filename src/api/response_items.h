// From the Responses API's tools and items to a Conversation.
#pragma once

#include <string>
#include <string_view>

#include "api/responses.h"

namespace sluice::api {

// The name that the model sees. "functions" is the namespace of every tool that names none.
std::string flat_name(std::string_view tool_namespace, std::string_view name);

class ItemReader {
 public:
  explicit ItemReader(const Context& context) : context_(context) {}

  // Returns the definitions of deferred tools. Tools that OpenAI's servers would run are left out, unless
  // this one can run them.
  std::string read_tools(const Field& list, bool deferred, std::string_view tool_namespace = {});
  void read_item(const Field& item);
  Message& add(Role role, std::string content);

  Conversation conversation;
  ClientTools client_tools;
  // What `configuration_update` items have set, in place of the request's own.
  std::string effort;
  std::optional<OutputFormat> format;

 private:
  std::string read_tool_entry(const Field& definition, bool deferred, std::string_view tool_namespace);
  std::string add_tool(Tool tool, ClientTool known, bool deferred);
  std::string update_tools(const Field& update);
  void update_configuration(const Field& item);
  void read_message(const Field& item);
  void read_agent_message(const Field& item);
  std::string read_output(const Field& item);
  void read_provider_call(const Field& item, std::string_view type);
  void read_other(const Field& item, std::string_view type);
  std::vector<Image>* images() { return context_.takes_images ? &conversation.images : nullptr; }
  Message& assistant();

  const Context& context_;
  std::string namespace_description_;  // goes before the description of its first tool
  std::map<std::string, Tool> removed_;
  size_t tool_changes_ = 0;
};

// vLLM's `previous_input_messages`, in Harmony's form or a chat's, as items.
json::array items_of_messages(const Field& messages);

}  // namespace sluice::api
