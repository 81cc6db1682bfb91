#include "chat/dialects/choose.h"

#include <algorithm>

#include "chat/dialects/dialect_file.h"
#include "chat/parse.h"
#include "chat/white_space.h"
#include "sluice/error.h"

namespace sluice::chat {
namespace {

[[noreturn]] void refuse(std::string_view flag, std::string_view name,
                         const std::vector<std::string_view>& known) {
  std::string message =
      std::string(flag) + ": \"" + std::string(name) + "\" is not supported; choose one of ";
  for (const std::string_view choice : known)
    message.append(choice).append(choice == known.back() ? "" : ", ");
  throw RequestError(std::string(flag), message);
}

const Dialect& reasoning_parser_named(std::string_view name, std::span<const Dialect> plugins) {
  const Dialect* dialect = find_reasoning_parser(name, plugins);
  if (dialect == nullptr) refuse("--reasoning-parser", name, reasoning_parser_names(plugins));
  return *dialect;
}

// Makes the dialect own all of its text, which may have come from several files.
void keep_alive(Dialect& dialect, std::vector<Dialect> plugins) {
  const auto owner = std::make_shared<const std::vector<Dialect>>(std::move(plugins));
  dialect.strings = {owner, dialect.strings.get()};
}

// `end` may be a phrase followed by a marker. The server inserts all of it to close reasoning, while the
// parser looks only for the marker.
void configure(ReasoningMarkers& markers, const std::string& start, const std::string& end) {
  const bool is_own_opener = !markers.open.empty() && start.starts_with(markers.open[0]);
  if (!trim(start).empty() && !is_own_opener) markers.open = {std::string(trim(start))};
  if (trim(end).empty()) return;
  size_t at = markers.close.empty() ? std::string::npos : end.find(markers.close[0]);
  if (at == std::string::npos) {
    const size_t tag = end.rfind('<');
    markers.close = {std::string(trim(std::string_view(end).substr(tag == std::string::npos ? 0 : tag)))};
    at = end.rfind(markers.close[0]);
  }
  markers.before_close = end.substr(0, at);
  markers.after_close = end.substr(at + markers.close[0].size());
}

Dialect combine(std::string_view chat_template, const Options& options, std::span<const Dialect> plugins) {
  const Dialect& detected = detect_dialect(chat_template, plugins);
  Dialect dialect = options.tool_call_parser.empty()
                        ? detected
                        : dialect_named(options.tool_call_parser, "--tool-call-parser", plugins);
  // With any tool parser, the chat template still determines the stop tokens and reasoning markers.
  dialect.stops.insert(dialect.stops.end(), detected.stops.begin(), detected.stops.end());
  const Dialect* reasoning = dialect.reasoning.open.empty() && !detected.is_harmony() ? &detected : &dialect;
  if (reasoning->reasoning.open.empty() && chat_template.find("think>") != std::string_view::npos) {
    reasoning = find_dialect("hermes");
  }
  if (!options.reasoning_parser.empty())
    reasoning = &reasoning_parser_named(options.reasoning_parser, plugins);
  if (reasoning->is_harmony() && options.tool_call_parser.empty()) return *reasoning;
  if (dialect.is_harmony() || reasoning->is_harmony()) return dialect;
  if (reasoning != &dialect) {
    dialect.reasoning = reasoning->reasoning;
    if (dialect.answer_open.empty()) {
      dialect.answer_open = reasoning->answer_open;
      dialect.answer_close = reasoning->answer_close;
    }
  }
  configure(dialect.reasoning, options.reasoning_start, options.reasoning_end);
  if (dialect.reasoning.open.empty() != dialect.reasoning.close.empty()) {
    throw RequestError("--reasoning-config",
                       "--reasoning-config: give both reasoning_start_str and reasoning_end_str, since the "
                       "template shows no markers");
  }
  // These models have two call formats. The one that the chat template uses goes first.
  if (dialect.name == "mistral" && chat_template.find("[ARGS]") == std::string_view::npos)
    std::ranges::reverse(dialect.call_formats);
  if (dialect.name == "gigachat3" && chat_template.find("<|function_call|>") == std::string_view::npos)
    std::ranges::reverse(dialect.call_formats);
  return dialect;
}

}  // namespace

const Dialect& dialect_named(std::string_view name, std::string_view flag, std::span<const Dialect> plugins) {
  const Dialect* dialect = find_dialect(name, plugins);
  if (dialect == nullptr) refuse(flag, name, tool_call_parser_names(plugins));
  return *dialect;
}

Dialect choose_dialect(std::string_view chat_template, const Options& options) {
  std::vector<Dialect> plugins = read_dialect_files(options.dialect_files);
  Dialect dialect = combine(chat_template, options, plugins);
  keep_alive(dialect, std::move(plugins));
  return dialect;
}

}  // namespace sluice::chat
