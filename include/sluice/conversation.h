// A chat's messages and tools, whichever API they came by. JSON is carried as text, so that these headers
// need no library.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

enum class Role { kSystem, kDeveloper, kUser, kAssistant, kTool };

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // as the client sent it: usually a JSON object, but not always valid
};

struct Message {
  Role role = Role::kUser;
  std::string content;  // an image's place in it is given by Image::marker
  std::string name;
  std::string reasoning;             // assistant
  std::vector<ToolCall> tool_calls;  // assistant
  std::string tool_call_id;          // tool
  std::string template_role;         // if not empty, the chat template sees this in place of `role`
};

// Structured output: a constraint on the answer. It applies after reasoning.
struct OutputFormat {
  enum class Kind { kText, kJsonObject, kJsonSchema, kRegex, kChoice, kGrammar, kStructuralTag };
  Kind kind = Kind::kText;
  std::string definition;  // the schema, pattern or grammar, or a structural tag in xgrammar's JSON
  std::vector<std::string> choices;
  std::string field;                           // the request field it came from, for error messages
  bool disable_any_whitespace = false;         // JSON has no white space outside its strings
  bool disable_additional_properties = false;  // an object that lists its properties gets no others
};

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // a JSON schema; empty when the client gave none
  bool strict = false;
  bool deferred = false;  // callable, but defined inside a message rather than in the list of tools
  // Set by the server for a tool that it runs itself, which is named NAMESPACE or NAMESPACE.FUNCTION. It
  // describes the namespace.
  std::optional<std::string> hosted;
  OutputFormat input_format;  // a regex or a Lark grammar that the string argument `input` must match
};

// gpt-oss sends this hosted tool plain code, which is the argument `code` everywhere else.
inline constexpr std::string_view kPythonTool = "python";

struct Image {
  std::string marker;           // stands for it in a message's content, and should occur in no other text
  std::string url;              // data:, file:, http: or https:
  std::string field = "image";  // where in the request it was, for error messages
  // The client's name for it. Without `url`, it is the image that last came with this name, while that is
  // cached.
  std::string uuid;
};

struct ToolChoice {
  enum class Mode { kAuto, kNone, kRequired, kNamed };
  Mode mode = Mode::kAuto;
  std::string name;  // with kNamed
  bool parallel = true;
};

struct Thinking {
  std::optional<bool> enabled;
  std::string effort;  // empty when not given
  std::optional<int> token_budget;
};

struct Conversation {
  std::vector<Message> messages;
  std::vector<Tool> tools;
  ToolChoice tool_choice;
  Thinking thinking;
  std::string template_kwargs;  // a JSON object, or empty
  bool add_generation_prompt = true;
  bool continue_final_message = false;
  std::vector<Image> images;
  std::string mm_processor_kwargs;  // a JSON object that sets the images' sizes, or empty
  std::string chat_template;        // in place of the model's, with ChatConfig::trust_request_chat_template
};

}  // namespace sluice
