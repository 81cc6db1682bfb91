#include "chat/grammar/calls.h"

#include <map>

#include "chat/dialects/harmony.h"

namespace sluice::chat {
namespace {

std::string head(const Dialect& dialect, const CallForm& form, const std::string& name) {
  if (dialect.ids != CallIds::kInName) return exactly(call_head(dialect, form, name));
  return exactly(std::string(form.open) + "functions." + name + ":") + "/[0-9]{1,6}/" +
         exactly(form.name_close);
}

std::string harmony_call(Lark& lark, std::span<const CallableTool> tools, const CompileCheck& check) {
  const CallForm form{.codec = Codec::kNamedJson};
  const std::string channel = literal(harmony::kChannel) + R"( ("commentary" | "analysis") )";
  const std::string to = literal(" to=" + std::string(harmony::kFunctions)) + " ";
  const std::string body = lark.terminal(R"((" "? )" + literal(harmony::kConstrain) +
                                         R"( "json" | " json" | " code")? )" + literal(harmony::kMessage));
  std::vector<std::string> recipient_last;
  std::vector<std::string> recipient_first;
  for (const CallableTool& tool : tools) {
    const std::string rest = body + " " + ArgumentGrammar(lark, form, tool, check).arguments();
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

  std::map<Codec, std::vector<std::string>> arguments;
  std::vector<std::string> sections;
  for (const CallForm& form : dialect.forms) {
    if (form.trust == Trust::kNearMiss) continue;
    std::vector<std::string>& of_tool = arguments[form.codec];
    std::vector<std::string> calls;
    for (const CallableTool& tool : tools) {
      if (of_tool.size() == calls.size())
        of_tool.push_back(ArgumentGrammar(lark, form, tool, check).arguments());
      const std::string_view brace = form.codec == Codec::kJsonObject ? " \"}\"" : "";
      calls.push_back(head(dialect, form, tool.name).append(of_tool[calls.size()]).append(brace));
    }
    const std::string call = lark.rule(any_of(calls) + exactly(form.close));
    const bool several = !dialect.one_call && (repeats || !form.section_close.empty());
    std::string section = exactly(form.section_open) + call;
    if (several) section.append(" (").append(exactly(form.separator)).append(call).append(")*");
    sections.push_back(section + exactly(form.section_close));
  }
  return lark.with_start(R"("\n"? "\n"? )" + any_of(sections));
}

}  // namespace sluice::chat
