// Checks a dialect against itself, for `sluice parse --round-trip`.
#include "chat/dialects/write_calls.h"
#include "chat/parse.h"

namespace sluice::chat {
namespace {

constexpr const char* kSchema =
    R"({"type":"object","properties":{"text":{"type":"string"},"count":{"type":"integer"},
    "done":{"type":"boolean"},"more":{"type":"object"}}})";

struct Turn {
  std::string raw;
  json::value meaning;  // as `summarize` gives it
};

Turn write_turn(const Dialect& dialect, const ToolCallFormat* format, std::span<const ToolCall> calls,
                bool has_text) {
  const ReasoningMarkers& markers = dialect.reasoning;
  const std::string reasoning = has_text && !markers.open.empty() ? "Let me see." : "";
  const std::string content =
      has_text && (format == nullptr || format->place != Place::kAnswerStart) ? "Here it is." : "";
  std::string raw;
  if (!reasoning.empty())
    raw = markers.open[0] + markers.label + "\n" + reasoning + markers.before_close + markers.close[0] +
          markers.after_close;
  raw += content;
  if (format != nullptr) raw.append(content.empty() ? "" : "\n").append(write_calls(dialect, *format, calls));
  json::array listed;
  for (const ToolCall& call : calls)
    listed.emplace_back(json::object{{"name", call.name}, {"arguments", parse_json(call.arguments).value()}});
  return {raw,
          json::object{{"reasoning", reasoning}, {"content", content}, {"tool_calls", std::move(listed)}}};
}

}  // namespace

std::vector<std::string> failed_round_trips(const Dialect& dialect) {
  if (dialect.is_harmony()) return {};
  const std::vector<ToolCall> calls = {
      {.name = "write_note",
       .arguments = R"({"text": "A \"café\",\n {and} <more> \\ 007", "count": -12, "done": true})"},
      {.name = "write_note", .arguments = R"({"more": {"list": [1.5, null, "a"]}, "text": "007"})"},
      {.name = "list-notes", .arguments = "{}"}};
  std::vector<Turn> turns = {write_turn(dialect, nullptr, {}, true)};
  for (const ToolCallFormat& format : dialect.call_formats) {
    if (format.confidence == Confidence::kNearMiss) continue;
    for (const ToolCall& call : calls) turns.push_back(write_turn(dialect, &format, {&call, 1}, false));
    turns.push_back(
        write_turn(dialect, &format, std::span(calls).first(dialect.one_call ? 1 : calls.size()), true));
  }

  ParseOptions options{.dialect = std::string(dialect.name),
                       .tools = {{.name = "write_note", .parameters = kSchema}, {.name = "list-notes"}},
                       .plugins = {&dialect, 1}};
  std::vector<std::string> failures;
  for (const Turn& turn : turns) {
    for (const size_t chunk : {0, 1, 5}) {
      options.chunk = chunk;
      const std::string summary = summarize(parse_output(turn.raw, options));
      if (parse_json(summary) == turn.meaning) continue;
      failures.push_back("wrote:    " + scalar_text(json::string(turn.raw)) +
                         "\nexpected: " + spaced_json(turn.meaning) + "\ngot:      " + summary);
      break;
    }
  }
  return failures;
}

}  // namespace sluice::chat
