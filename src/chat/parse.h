// Runs the reasoning and tool parsers on raw model output, with no model. Implements `sluice parse`.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/dialects/dialect.h"
#include "sluice/conversation.h"
#include "sluice/event.h"

namespace sluice::chat {

struct ParseOptions {
  std::string dialect;  // a dialect's name or a --tool-call-parser name
  std::vector<Tool> tools;
  bool starts_in_reasoning = false;
  bool cut_by_length = false;
  size_t chunk = 0;  // bytes given to the parser at a time; 0 for all at once
  std::span<const Dialect> plugins;
};

// Throws RequestError for an unknown dialect, listing the known ones.
std::vector<Event> parse_output(std::string_view raw, const ParseOptions& options);

// {"reasoning":"","content":"","tool_calls":[{"name":"","arguments":{}}]}, with finished calls only.
std::string summarize(const std::vector<Event>& events);

// A JSON array of tools in any of the three APIs' forms, or a request that holds one. Throws RequestError.
std::vector<Tool> read_tools(std::string_view json);

// Writes sample turns in each of the dialect's formats, and parses them in chunks of several sizes. Returns a
// description of each turn that does not come back as it was written.
std::vector<std::string> failed_round_trips(const Dialect& dialect);

// What --tool-call-parser and --reasoning-parser accept.
std::vector<std::string_view> tool_call_parser_names(std::span<const Dialect> plugins = {});
std::vector<std::string_view> reasoning_parser_names(std::span<const Dialect> plugins = {});

}  // namespace sluice::chat
