// Tools that a client runs, and declares by their type alone: the provider's models know them from training,
// so ours are given a description and a schema.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/field.h"
#include "sluice/conversation.h"

namespace sluice::api {

// `shell`, `local_shell`, `apply_patch`, `computer` or `tool_search`. Nothing for any other type, or if
// OpenAI's servers would run it.
std::optional<Tool> read_openai_builtin(const Field& definition);
// The members of the item of a call to one, other than its ids. `arguments` are null while they are
// unfinished.
json::object builtin_call(std::string_view type, const json::value& arguments);

// Anthropic's bash, editor, memory, computer and wait tools, or a toolset's members, which are named
// TOOLSET__MEMBER. None for any other type.
std::vector<Tool> read_anthropic_builtin(const Field& definition);
// "computer" or "browser" for the type of a toolset, and else empty.
std::string_view toolset_name(std::string_view type);

// An OpenAI `custom` tool, as a function with one string, `input`.
Tool read_custom_tool(const Field& definition);
std::string custom_arguments(std::string_view input);
// The reverse. Empty while the arguments are unfinished.
std::string custom_input(std::string_view arguments);

// Null unless they are a whole JSON object.
json::value parsed_arguments(std::string_view arguments);

}  // namespace sluice::api
