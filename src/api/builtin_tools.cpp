#include "api/builtin_tools.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <sstream>

#include "api/parameters.h"
#include "base/limits.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

struct Builtin {
  std::string_view name;
  // Words of the form NAME:TYPE, with a ? after an optional one's name. A TYPE is one of JSON Schema's,
  // TYPE[], the strings A|B|C, or `point` or `target`.
  std::string_view parameters;
  std::string_view description;
  bool is_default = true;  // of a toolset's member
};

constexpr Builtin kShell = {
    "shell", "commands:string[] timeout_ms?:integer max_output_length?:integer",
    "Runs shell commands, one after another, and gives the output and exit code of each."};
constexpr Builtin kLocalShell = {
    "local_shell", "command:string[] working_directory?:string timeout_ms?:integer",
    R"(Runs a program. `command` is its argument vector, such as ["bash", "-lc", "ls"].)"};
constexpr Builtin kApplyPatch = {
    "apply_patch", "type:create_file|update_file|delete_file path:string diff?:string",
    "Creates, updates or deletes one file. To create it, `diff` is its lines, each after a +. To update it, "
    "`diff` is hunks with no file header: a line @@, then lines that start with a space (context), - "
    "(removed) "
    "or + (added). Give about three lines of context."};
constexpr Builtin kOpenAiComputer = {
    "computer",
    "type:screenshot|click|double_click|drag|keypress|move|scroll|type|wait x?:integer y?:integer "
    "button?:left|right|wheel|back|forward keys?:string[] path?:point[] scroll_x?:integer scroll_y?:integer "
    "text?:string",
    "Does one action on a screen, and gives a screenshot. Pointer actions need `x` and `y` in pixels, "
    "`click` a "
    "`button` too, `drag` a `path`, `keypress` its `keys`, `scroll` both distances, and `type` its `text`."};
constexpr Builtin kToolSearch = {"tool_search", "query:string",
                                 "Finds further tools, which can then be called."};

constexpr Builtin kBash = {
    "bash", "command?:string restart?:boolean",
    "Runs a command in a bash session that keeps its state. `restart` starts it anew."};
constexpr std::string_view kEditing =
    "Views and edits files. `view` shows a folder, or a file's lines, all or those in `view_range` (from 1; "
    "-1 is "
    "the end). `create` writes `file_text`. `str_replace` replaces `old_str`, which must occur exactly once, "
    "with "
    "`new_str`. `insert` adds text after the line `insert_line`.";
constexpr Builtin kOldEditor = {
    "str_replace_editor",
    "command:view|create|str_replace|insert|undo_edit path:string view_range?:integer[] file_text?:string "
    "old_str?:string new_str?:string insert_line?:integer",
    kEditing};
constexpr Builtin kEditor = {"str_replace_based_edit_tool",
                             "command:view|create|str_replace|insert path:string view_range?:integer[] "
                             "file_text?:string old_str?:string "
                             "new_str?:string insert_line?:integer insert_text?:string",
                             kEditing};
constexpr Builtin kMemory = {
    "memory",
    "command:view|create|str_replace|insert|delete|rename path?:string view_range?:integer[] "
    "file_text?:string "
    "old_str?:string new_str?:string insert_line?:integer insert_text?:string old_path?:string "
    "new_path?:string",
    "Keeps notes between conversations, as files under /memories. View that folder before you start a task. "
    "`rename` takes `old_path` and `new_path`, and every other command a `path`."};
constexpr Builtin kComputer = {
    "computer",
    "action:screenshot|key|hold_key|type|cursor_position|mouse_move|left_click|right_click|middle_click|"
    "double_click|triple_click|left_click_drag|left_mouse_down|left_mouse_up|scroll|wait|zoom "
    "coordinate?:integer[] start_coordinate?:integer[] text?:string scroll_direction?:up|down|left|right "
    "scroll_amount?:integer duration?:integer region?:integer[]",
    "Does one action with a screen's mouse and keyboard. A coordinate is [x, y] in pixels. `text` is what to "
    "type, or keys such as ctrl+s."};
constexpr Builtin kWait = {"wait", "timeout_seconds?:integer",
                           "Waits until a running tool call has a result."};

constexpr std::string_view kClickAt = "coordinate?:integer[] text?:string";
constexpr Builtin kComputerToolset[] = {
    {"screenshot", "", "Shows the screen."},
    {"zoom", "region:integer[]", "Shows the region [x0, y0, x1, y1] enlarged."},
    {"cursor_position", "", "Gives the pointer's position."},
    {"mouse_move", "coordinate:integer[]", "Moves the pointer to [x, y]."},
    {"left_click", kClickAt, "Clicks at [x, y], with the keys in `text` held."},
    {"right_click", kClickAt, "Clicks the right button at [x, y]."},
    {"middle_click", kClickAt, "Clicks the middle button at [x, y]."},
    {"double_click", kClickAt, "Clicks twice at [x, y]."},
    {"triple_click", kClickAt, "Clicks three times at [x, y]."},
    {"left_click_drag", "start_coordinate:integer[] coordinate:integer[] text?:string", "Drags the pointer."},
    {"left_mouse_down", "", "Presses the left button."},
    {"left_mouse_up", "", "Releases the left button."},
    {"scroll", "scroll_direction:up|down|left|right scroll_amount:integer coordinate?:integer[] text?:string",
     "Turns the wheel."},
    {"type", "text:string", "Types text."},
    {"key", "text:string repeat?:integer", "Presses keys, such as ctrl+s."},
    {"hold_key", "text:string duration:integer", "Holds keys for some seconds."},
    {"wait", "duration:integer", "Waits for some seconds."},
};

constexpr std::string_view kTab = "tab_id?:string";
constexpr std::string_view kTarget = "target:target tab_id?:string";
constexpr std::string_view kClickOn = "target:target modifiers?:string tab_id?:string";
constexpr Builtin kBrowserToolset[] = {
    {"navigate", "url:string tab_id?:string", "Opens a URL."},
    {"screenshot", kTab, "Shows the page."},
    {"zoom", "region:integer[] tab_id?:string", "Shows the region [x0, y0, x1, y1] enlarged."},
    {"read_page", "depth?:integer filter?:all|interactive ref?:string tab_id?:string",
     "Lists the page's elements, each with a `ref`."},
    {"get_page_text", kTab, "Gives the page's text."},
    {"find", "query:string tab_id?:string", "Finds elements by a description."},
    {"left_click", kClickOn, "Clicks an element by its `ref`, or a coordinate."},
    {"right_click", kClickOn, "Clicks the right button."},
    {"middle_click", kClickOn, "Clicks the middle button."},
    {"double_click", kClickOn, "Clicks twice."},
    {"triple_click", kClickOn, "Clicks three times."},
    {"hover", kTarget, "Rests the pointer on a target."},
    {"mouse_move", kTarget, "Moves the pointer to a coordinate."},
    {"left_mouse_down", kTarget, "Presses the left button at a coordinate."},
    {"left_mouse_up", kTarget, "Releases the left button at a coordinate."},
    {"left_click_drag", "from:target target:target tab_id?:string", "Drags between two coordinates."},
    {"scroll", "target:target scroll_direction:up|down|left|right scroll_amount?:integer tab_id?:string",
     "Turns the wheel at a coordinate."},
    {"scroll_to", kTarget, "Brings an element into view."},
    {"form_input", "target:target value:any tab_id?:string", "Sets a form element's value."},
    {"type", "text:string tab_id?:string", "Types text."},
    {"key", "text:string repeat?:integer tab_id?:string", "Presses keys, such as ctrl+a."},
    {"hold_key", "text:string duration:number tab_id?:string", "Holds keys for some seconds."},
    {"wait", "duration:number tab_id?:string", "Waits for some seconds."},
    {"list_tabs", "", "Lists the tabs."},
    {"new_tab", "", "Opens a tab."},
    {"switch_tab", "tab_id:string", "Goes to a tab."},
    {"close_tab", "tab_id:string", "Closes a tab."},
    {"file_upload", "target:target paths?:string[] document_ids?:string[] tab_id?:string",
     "Gives files to an element.", false},
    {"javascript_exec", "text:string tab_id?:string", "Runs JavaScript in the page.", false},
    {"read_console", kTab, "Gives the console's messages.", false},
    {"read_network", kTab, "Gives the page's requests.", false},
};

json::object object_schema(std::string_view parameters);

json::object type_schema(const std::string& type) {
  if (type == "any") return {};
  if (type == "point") return object_schema("x:integer y:integer");
  if (type == "target") return object_schema("type:ref|coordinate ref?:string x?:integer y?:integer");
  if (type.ends_with("[]"))
    return {{"type", "array"}, {"items", type_schema(type.substr(0, type.size() - 2))}};
  if (type.find('|') == std::string::npos) return {{"type", type}};
  json::array names;
  std::istringstream choices(type);
  for (std::string name; std::getline(choices, name, '|');) names.emplace_back(name);
  return {{"type", "string"}, {"enum", std::move(names)}};
}

json::object object_schema(std::string_view parameters) {
  json::object properties;
  json::array required;
  std::istringstream words{std::string(parameters)};
  for (std::string word; words >> word;) {
    const std::string name = word.substr(0, word.find_first_of("?:"));
    properties[name] = type_schema(word.substr(word.find(':') + 1));
    if (word[name.size()] != '?') required.emplace_back(name);
  }
  return {{"type", "object"}, {"properties", std::move(properties)}, {"required", std::move(required)}};
}

Tool tool_of(const Builtin& builtin) {
  return {std::string(builtin.name), std::string(builtin.description),
          to_json(object_schema(builtin.parameters))};
}

void add_screen_size(const Field& width, const Field& height, Tool& tool) {
  if (!width || !height) return;
  tool.description += fmt::format(" The screen is {} by {} pixels.", *width.integer(1), *height.integer(1));
}

std::optional<Tool> read_shell(const Field& environment) {
  if (environment && environment["type"].text() != "local") return std::nullopt;
  Tool tool = tool_of(kShell);
  for (const Field& skill : environment["skills"].items(limits::kTools)) {
    append_line(tool.description,
                fmt::format("The skill {}, described in {}/SKILL.md: {}", skill["name"].text(),
                            skill["path"].text(), skill["description"].text()));
  }
  return tool;
}

std::vector<Tool> read_toolset(std::string_view name, const Field& configs) {
  std::vector<Tool> tools;
  using Members = std::span<const Builtin>;
  for (const Builtin& member : name == "browser" ? Members(kBrowserToolset) : Members(kComputerToolset)) {
    if (!configs[member.name]["enabled"].boolean().value_or(member.is_default)) continue;
    tools.emplace_back(tool_of(member)).name = fmt::format("{}__{}", name, member.name);
  }
  return tools;
}

json::object with_defaults(const json::value& arguments, const json::object& defaults) {
  json::object members = arguments.is_object() ? arguments.get_object() : json::object();
  members.insert(defaults.begin(), defaults.end());
  return members;
}

}  // namespace

std::optional<Tool> read_openai_builtin(const Field& definition) {
  const std::string_view type = definition["type"].text();
  if (type == "shell") return read_shell(definition["environment"]);
  if (type == "local_shell") return tool_of(kLocalShell);
  if (type == "apply_patch") return tool_of(kApplyPatch);
  if (type == "computer" || type.starts_with("computer_use")) {
    Tool tool = tool_of(kOpenAiComputer);
    add_screen_size(definition["display_width"], definition["display_height"], tool);
    return tool;
  }
  if (type != "tool_search" || (!definition["parameters"] && definition["execution"].text() != "client"))
    return std::nullopt;
  definition.mark_read();
  Tool tool = tool_of(kToolSearch);
  if (const Field description = definition["description"]) tool.description = description.text();
  if (const Field schema = definition["parameters"]) tool.parameters = schema.object_text();
  return tool;
}

json::object builtin_call(std::string_view type, const json::value& arguments) {
  if (type == "tool_search")
    return {{"type", "tool_search_call"}, {"execution", "client"}, {"arguments", arguments}};
  if (type == "shell") {
    return {{"type", "shell_call"},
            {"environment", nullptr},
            {"action", with_defaults(arguments, {{"commands", json::array()},
                                                 {"timeout_ms", nullptr},
                                                 {"max_output_length", nullptr}})}};
  }
  if (type == "local_shell") {
    return {
        {"type", "local_shell_call"},
        {"action",
         with_defaults(arguments, {{"type", "exec"}, {"command", json::array()}, {"env", json::object()}})}};
  }
  if (type == "apply_patch") {
    json::object operation = with_defaults(arguments, {{"type", "update_file"}, {"path", ""}});
    if (operation["type"] != "delete_file") operation.emplace("diff", "");
    return {{"type", "apply_patch_call"}, {"operation", std::move(operation)}};
  }
  json::object action = with_defaults(arguments, {{"type", "wait"}, {"keys", nullptr}});
  if (action["type"] == "click") action.emplace("button", "left");
  json::object call{{"type", "computer_call"}, {"pending_safety_checks", json::array()}};
  if (type == "computer") {
    call["actions"].emplace_array().emplace_back(std::move(action));
  } else {
    call["action"] = std::move(action);
  }
  return call;
}

std::string_view toolset_name(std::string_view type) {
  return type.starts_with("computer_toolset_")  ? "computer"
         : type.starts_with("browser_toolset_") ? "browser"
                                                : "";
}

std::vector<Tool> read_anthropic_builtin(const Field& definition) {
  const std::string_view type = definition["type"].text();
  if (const std::string_view name = toolset_name(type); !name.empty())
    return read_toolset(name, definition["configs"]);
  // The type ends in the date of its version.
  const std::string_view family = type.substr(0, type.rfind('_'));
  const Builtin* builtin = family == "bash" ? &kBash
                           : family == "text_editor"
                               ? (type < "text_editor_20250429" ? &kOldEditor : &kEditor)
                           : family == "memory"   ? &kMemory
                           : family == "computer" ? &kComputer
                           : family == "wait"     ? &kWait
                                                  : nullptr;
  if (builtin == nullptr) return {};
  Tool tool = tool_of(*builtin);
  if (const std::string_view name = definition["name"].text(); !name.empty()) tool.name = name;
  add_screen_size(definition["display_width_px"], definition["display_height_px"], tool);
  return {std::move(tool)};
}

Tool read_custom_tool(const Field& definition) {
  Tool tool = read_tool(definition, "parameters");
  tool.parameters =
      R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"],"additionalProperties":false})";
  append_line(tool.description, "Give the raw text as `input`.");
  const Field format = definition["format"]["grammar"].or_else(definition["format"]);
  if (const Field grammar = format["definition"]) {
    const std::string_view syntax = format["syntax"].one_of({"lark", "regex"});
    append_line(tool.description, fmt::format("It must match this {} grammar:\n{}", syntax, grammar.text()));
    tool.input_format = {
        .kind = syntax == "regex" ? OutputFormat::Kind::kRegex : OutputFormat::Kind::kGrammar,
        .definition = std::string(grammar.text()),
        .field = grammar.path()};
  }
  return tool;
}

std::string custom_arguments(std::string_view input) { return to_json(json::object{{"input", input}}); }

std::string custom_input(std::string_view arguments) {
  const json::value parsed = parsed_arguments(arguments);
  if (parsed.is_null()) return {};
  const Field input = Field(parsed)["input"];
  return std::string(input.is_string() ? input.text() : arguments);
}

json::value parsed_arguments(std::string_view arguments) {
  try {
    return parse_object(arguments, "arguments");
  } catch (const RequestError&) {
    return nullptr;
  }
}

}  // namespace sluice::api
