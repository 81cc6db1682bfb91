#include "chat/reply/plan.h"

#include <algorithm>
#include <set>

#include "chat/dialects/harmony.h"
#include "chat/grammar/lark.h"
#include "chat/grammar/tool_calls.h"
#include "sluice/error.h"

namespace sluice::chat {
namespace {

using Mode = ToolChoice::Mode;

std::vector<const Tool*> callable_tools(const Conversation& conversation) {
  const ToolChoice& choice = conversation.tool_choice;
  std::vector<const Tool*> tools;
  std::set<std::string_view> names;
  for (const Tool& tool : conversation.tools) {
    const bool chosen = choice.mode == Mode::kNamed ? tool.name == choice.name : choice.mode != Mode::kNone;
    if (chosen && names.insert(tool.name).second) tools.push_back(&tool);
  }
  if (tools.empty() && choice.mode == Mode::kNamed) {
    throw RequestError("tool_choice",
                       "tool_choice names " + literal(choice.name) + ", which is not among the tools");
  }
  if (tools.empty() && choice.mode == Mode::kRequired) {
    throw RequestError("tool_choice", "tool_choice requires a call, but there are no tools");
  }
  return tools;
}

// A regex for the headers of calls to hosted tools, whose bodies are unconstrained. Removes those tools from
// `tools`.
std::string take_hosted_headers(std::vector<const Tool*>& tools) {
  using namespace harmony;
  std::string names;
  for (const Tool* tool : tools) {
    if (tool->hosted) names.append(names.empty() ? "" : "|").append(escape_regex(tool->name));
  }
  std::erase_if(tools, [](const Tool* tool) { return tool->hosted.has_value(); });
  if (names.empty()) return {};
  const std::string channel = escape_regex(kChannel) + "(analysis|commentary)";
  const std::string to = " to=(" + names + ")";
  return "(" + channel + to + "|" + to + channel + ")(( ?" + escape_regex(kConstrain) + "| )(json|code))?";
}

// Every Harmony header must match one of these grammars or the tool call grammar, so the model cannot call a
// tool that was not offered.
void add_harmony_headers(const GrammarCache& cache, bool must_call, const std::string& hosted,
                         ReplyGrammars& grammars) {
  using namespace harmony;
  const auto header = [&](const std::string& channels) {
    return cache.pattern(escape_regex(kAssistant) + escape_regex(kChannel) + channels +
                         escape_regex(kMessage));
  };
  const std::string final = "final( ?" + escape_regex(kConstrain) + "json)?";
  grammars.reasoning_opener = header("analysis");
  if (!hosted.empty())
    grammars.hosted_opener = cache.pattern(escape_regex(kAssistant) + hosted + escape_regex(kMessage));
  grammars.needs_preamble = true;
  if (grammars.format) {
    grammars.preamble = header(final);
  } else if (!must_call) {
    grammars.text_opener = header("(commentary|" + final + ")");
  }
}

void add_openers(const GrammarCache& cache, const Dialect& dialect, ReplyGrammars& grammars) {
  const ReasoningMarkers& reasoning = dialect.reasoning;
  const bool has_headers = !dialect.recipients.open.empty();
  if (has_headers && grammars.format) {
    grammars.preamble =
        cache.pattern(header_pattern(dialect.recipients, escape_regex(dialect.recipients.user)));
    grammars.needs_preamble = true;
  }
  if (reasoning.open.empty()) return;
  grammars.reasoning_opener = cache.pattern((has_headers ? " ?" : "\\n?") + escape_regex(reasoning.open[0]));
  if (grammars.format && !has_headers && !reasoning.after_close.empty())
    grammars.preamble = cache.pattern(escape_regex(reasoning.after_close));
}

}  // namespace

ReplyPlan plan_chat_reply(const ReplyContext& context, const GrammarCache& cache, const Options& flags,
                          const Conversation& conversation, const Prompt& prompt,
                          const ReplyOptions& options) {
  const Dialect& dialect = context.dialect;
  const Mode mode = conversation.tool_choice.mode;
  std::vector<const Tool*> tools = callable_tools(conversation);
  const std::string hosted = dialect.is_harmony() ? take_hosted_headers(tools) : "";
  const bool must_call = mode == Mode::kRequired || mode == Mode::kNamed;
  const bool has_format = options.format.kind != OutputFormat::Kind::kText && !must_call;
  const bool skips_reasoning = has_format && flags.enable_in_reasoning;
  const bool starts_in_reasoning = prompt.starts_in_reasoning && !skips_reasoning;
  const std::optional<int> budget = conversation.thinking.token_budget;

  ReplyPlan plan;
  plan.prefill = prompt.prefill;
  if (!options.sampling.ignore_eos) plan.end_markers = context.markers.end_markers;
  plan.bans_calls = mode == Mode::kNone && !conversation.tools.empty();
  plan.has_strict_tools = std::ranges::any_of(tools, &Tool::strict);
  plan.parallel_calls = conversation.tool_choice.parallel && mode != Mode::kNamed;
  plan.constrains_answer =
      must_call || has_format ||
      (dialect.is_harmony() && flags.constrain_tool_calls && !options.sampling.ignore_eos);
  plan.calls_end_turn = must_call || has_format || dialect.one_call;
  plan.may_open_reasoning =
      prompt.may_open_reasoning && !skips_reasoning && (!dialect.is_harmony() || budget != 0);
  plan.reasoning_budget = budget >= 0 ? budget : std::nullopt;
  plan.close_runaway_reasoning = flags.close_runaway_reasoning && !options.sampling.ignore_eos;
  plan.drops_first_space = context.tokenizer.drops_first_space() && prompt.prefill.empty();

  const bool parses_tool_calls = dialect.name != "none" || !tools.empty();
  if (parses_tool_calls || !dialect.reasoning.open.empty()) {
    plan.parser = std::make_unique<Parser>(
        dialect, ParserSetup{conversation.tools, plan.bans_calls, starts_in_reasoning, prompt.prefill});
  }
  if (!tools.empty() && (plan.constrains_answer || flags.constrain_tool_calls))
    plan.grammars.calls = cache.calls(tools, plan.calls_end_turn);
  if (has_format) plan.grammars.format = cache.format(options.format);
  if (plan.constrains_answer && dialect.is_harmony()) {
    add_harmony_headers(cache, must_call, hosted, plan.grammars);
  } else if (plan.constrains_answer) {
    add_openers(cache, dialect, plan.grammars);
  }
  return plan;
}

}  // namespace sluice::chat
