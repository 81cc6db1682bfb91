#include "chat/parse.h"

#include <algorithm>
#include <set>

#include "chat/dialects/choose.h"
#include "chat/parser/parser.h"
#include "chat/parser/strings.h"
#include "chat/schema.h"
#include "chat/white_space.h"
#include "sluice/error.h"

#include <boost/json/serialize.hpp>

namespace sluice::chat {

std::vector<Event> parse_output(std::string_view raw, const ParseOptions& options) {
  const Dialect& dialect = dialect_named(options.dialect, "--dialect", options.plugins);
  bool truncated = options.cut_by_length;
  for (const std::string_view stop : dialect.stops) {
    if (!trim_end(raw).ends_with(stop)) continue;
    raw = raw.substr(0, raw.rfind(stop));
    truncated = false;
  }

  Parser parser(dialect, {.tools = options.tools, .starts_in_reasoning = options.starts_in_reasoning});
  std::vector<Event> events;
  const size_t chunk = options.chunk > 0 ? std::min(options.chunk, raw.size()) : raw.size();
  for (size_t at = 0; at < raw.size(); at += chunk) parser.push(raw.substr(at, chunk), events);
  parser.finish(truncated, events);
  const FinishReason ended = parser.finished_calls() > 0 ? FinishReason::kToolCalls : FinishReason::kStop;
  events.emplace_back(Finished{.reason = truncated ? FinishReason::kLength : ended,
                               .recovered_calls = parser.recovered_calls()});
  return events;
}

std::string summarize(const std::vector<Event>& events) {
  std::string reasoning;
  std::string content;
  std::string calls;
  std::string call;
  for (const Event& event : events) {
    if (const auto* thought = std::get_if<ReasoningDelta>(&event)) reasoning += thought->text;
    if (const auto* text = std::get_if<TextDelta>(&event)) content += text->text;
    if (const auto* start = std::get_if<CallStart>(&event)) {
      call = "{\"name\":";
      append_quoted(start->name, call);
      call += ",\"arguments\":";
    }
    if (const auto* arguments = std::get_if<CallArguments>(&event)) call += arguments->text;
    if (std::holds_alternative<CallEnd>(event))
      calls.append(calls.empty() ? "" : ",").append(call).append("}");
  }
  // Unescaped newlines can only be JSON formatting by the model, and the summary must be one line.
  std::erase_if(calls, [](char byte) { return byte == '\n' || byte == '\r'; });
  std::string summary = "{\"reasoning\":";
  append_quoted(reasoning, summary);
  summary += ",\"content\":";
  append_quoted(content, summary);
  return summary + ",\"tool_calls\":[" + calls + "]}";
}

std::vector<Tool> read_tools(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const std::optional<json::value> file = parse_json(text);
  if (!file) throw RequestError("--tools", "--tools: the file is not valid JSON in UTF-8");
  const json::array* list = file->is_array() ? file->if_array() : array_member(*file, "tools");
  if (list == nullptr)
    throw RequestError("--tools", "--tools: expected an array of tools, or an object with \"tools\"");
  std::vector<Tool> tools;
  for (const json::value& entry : *list) {
    const json::value* nested = member(entry, "function");
    const json::value& function = nested != nullptr ? *nested : entry;
    const json::value* schema = member(function, "parameters");
    if (schema == nullptr) schema = member(function, "input_schema");
    tools.push_back({.name = std::string(string_member(function, "name")),
                     .description = std::string(string_member(function, "description")),
                     .parameters = schema != nullptr ? json::serialize(*schema) : ""});
    if (tools.back().name.empty()) {
      throw RequestError("--tools", "--tools: tool " + std::to_string(tools.size() - 1) + " has no \"name\"");
    }
  }
  return tools;
}

std::vector<std::string_view> tool_call_parser_names(std::span<const Dialect> plugins) {
  std::set<std::string_view> names;
  for (const std::span<const Dialect> list : {plugins, dialects()}) {
    for (const Dialect& dialect : list) {
      names.insert(dialect.name);
      names.insert(dialect.aliases.begin(), dialect.aliases.end());
    }
  }
  return {names.begin(), names.end()};
}

std::vector<std::string_view> reasoning_parser_names(std::span<const Dialect> plugins) {
  std::set<std::string_view> names;
  for (const std::span<const Dialect> list : {plugins, dialects()}) {
    for (const Dialect& dialect : list)
      names.insert(dialect.reasoning_parsers.begin(), dialect.reasoning_parsers.end());
  }
  return {names.begin(), names.end()};
}

}  // namespace sluice::chat
