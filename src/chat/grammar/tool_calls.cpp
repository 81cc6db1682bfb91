#include "chat/grammar/tool_calls.h"

#include <map>

#include "chat/dialects/harmony.h"

namespace sluice::chat {
namespace {

std::string head(const Dialect& dialect, const ToolCallFormat& format, const std::string& name) {
  if (dialect.ids != CallIds::kInName) return exactly(call_head(dialect, format, name));
  return exactly(std::string(format.open) + "functions." + name + ":") + "/[0-9]{1,6}/" +
         exactly(format.name_close);
}

std::string harmony_call(Lark& lark, std::span<const CallableTool> tools, const CompileCheck& check) {
  const ToolCallFormat format{.syntax = ArgumentSyntax::kNamedJson};
  const std::string channel = literal(harmony::kChannel) + R"( ("commentary" | "analysis") )";
  const std::string to = literal(" to=" + std::string(harmony::kFunctions)) + " ";
  const std::string body = lark.terminal(R"((" "? )" + literal(harmony::kConstrain) +
                                         R"( "json" | " json" | " code")? )" + literal(harmony::kMessage));
  std::vector<std::string> recipient_last;
  std::vector<std::string> recipient_first;
  for (const CallableTool& tool : tools) {
    const std::string rest = body + " " + ArgumentGrammar(lark, format, tool, check).arguments();
    recipient_last.push_back(literal(tool.name).append(" ").append(rest));
    recipient_first.push_back(literal(tool.name).append(" ").append(channel).append(rest));
  }
  return literal(harmony::kAssistant) +
         any_of({channel + to + any_of(recipient_last), to + any_of(recipient_first)});
}

}  // namespace

std::string call_grammar(const Dialect& dialect, std::span<const CallableTool> tools, bool repeats,
                         const CompileCheck& check) {
  Lark lark;
  if (dialect.is_harmony()) return lark.with_start(harmony_call(lark, tools, check));

  std::map<ArgumentSyntax, std::vector<std::string>> arguments;
  std::vector<std::string> sections;
  for (const ToolCallFormat& format : dialect.call_formats) {
    if (format.confidence == Confidence::kNearMiss) continue;
    std::vector<std::string>& of_tool = arguments[format.syntax];
    std::vector<std::string> calls;
    for (const CallableTool& tool : tools) {
      if (of_tool.size() == calls.size())
        of_tool.push_back(ArgumentGrammar(lark, format, tool, check).arguments());
      const std::string_view brace = format.syntax == ArgumentSyntax::kJsonObject ? " \"}\"" : "";
      calls.push_back(head(dialect, format, tool.name).append(of_tool[calls.size()]).append(brace));
    }
    const std::string call = lark.rule(any_of(calls) + exactly(format.close));
    const bool several = !dialect.one_call && (repeats || !format.section_close.empty());
    std::string section = exactly(format.section_open) + call;
    if (several) section.append(" (").append(exactly(format.separator)).append(call).append(")*");
    sections.push_back(section + exactly(format.section_close));
  }
  if (dialect.recipients.open.empty()) return lark.with_start(R"("\n"? "\n"? )" + any_of(sections));
  std::string names;
  for (const CallableTool& tool : tools)
    names.append(names.empty() ? "" : "|").append(escape_regex(tool.name));
  return lark.with_start("/" + header_pattern(dialect.recipients, names) + "/? " + any_of(sections));
}

std::string header_pattern(const Recipients& recipients, const std::string& names) {
  return "(" + escape_regex(recipients.next_message) + ")? ?" + escape_regex(recipients.open) + "(" + names +
         ")" + escape_regex(recipients.close);
}

}  // namespace sluice::chat
