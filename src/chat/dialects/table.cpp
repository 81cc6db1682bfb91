// Every dialect. A new one that fits an existing codec needs an entry here and nothing else.
#include "chat/dialects/dialect.h"
#include "chat/dialects/harmony.h"

namespace sluice::chat {
namespace {

ReasoningMarkers think(const char* before_close = "\n", const char* after_close = "\n\n") {
  return {
      .open = {"<think>"}, .close = {"</think>"}, .before_close = before_close, .after_close = after_close};
}

CallForm json_object(std::string_view open, std::string_view close) {
  return {.open = open, .close = close, .separator = "\n"};
}

CallForm json_array(std::string_view open, std::string_view close) {
  return {.section_open = open, .separator = ", ", .section_close = close};
}

CallForm python(std::string_view open, std::string_view separator, std::string_view close) {
  return {.codec = Codec::kPython, .section_open = open, .separator = separator, .section_close = close};
}

CallForm with(Trust trust, CallForm form, Place place = Place::kAnywhere) {
  form.trust = trust;
  form.place = place;
  return form;
}

CallForm hermes() { return json_object("<tool_call>\n", "\n</tool_call>"); }

CallForm llama_json(std::string_view open) {
  return {.section_open = open, .separator = "; ", .arguments_key = "parameters"};
}

CallForm python_list() { return with(Trust::kUnmarked, python("[", ", ", "]"), Place::kAnswerStart); }

CallForm gemma(std::string_view open, std::string_view close) {
  return {.codec = Codec::kGemma, .open = open, .close = close};
}

CallForm qwen_function(std::string_view open, std::string_view close = "\n</tool_call>") {
  return {.codec = Codec::kTagged,
          .open = open,
          .name_close = ">\n",
          .close = close,
          .separator = "\n",
          .tags = {.key_open = "<parameter=",
                   .key_close = ">\n",
                   .value_close = "\n</parameter>\n",
                   .end = "</function>",
                   .trims_line_feeds = true,
                   .closer_may_be_data = true,
                   .python_literals = true}};
}

CallForm seed_function() {
  CallForm form = qwen_function("<seed:tool_call>\n<function=", "\n</seed:tool_call>");
  form.tags.key_close = ">";
  form.tags.value_close = "</parameter>\n";
  form.tags.closer_may_be_data = false;
  return form;
}

CallForm glm(bool line_feeds) {
  return {.codec = Codec::kTagged,
          .open = "<tool_call>",
          .name_close = line_feeds ? "\n" : "",
          .separator = line_feeds ? "\n" : "",
          .tags = {.key_open = "<arg_key>",
                   .key_close = line_feeds ? "</arg_key>\n<arg_value>" : "</arg_key><arg_value>",
                   .value_close = line_feeds ? "</arg_value>\n" : "</arg_value>",
                   .end = "</tool_call>"}};
}

CallForm dsml(std::string_view open, std::string_view close) {
  return {.codec = Codec::kTagged,
          .section_open = open,
          .open = "<｜DSML｜invoke name=\"",
          .name_close = "\">\n",
          .separator = "\n",
          .section_close = close,
          .tags = {.key_open = "<｜DSML｜parameter name=\"",
                   .key_close = "\" string=\"true\">",
                   .json_key_close = "\" string=\"false\">",
                   .value_close = "</｜DSML｜parameter>\n",
                   .end = "</｜DSML｜invoke>"}};
}

CallForm minimax_invoke() {
  return {.codec = Codec::kTagged,
          .section_open = "<minimax:tool_call>\n",
          .open = "<invoke name=\"",
          .name_close = "\">\n",
          .separator = "\n",
          .section_close = "\n</minimax:tool_call>",
          .tags = {.key_open = "<parameter name=\"",
                   .key_close = "\">",
                   .value_close = "</parameter>\n",
                   .end = "</invoke>"}};
}

CallForm step3(std::string_view open) {
  return {.codec = Codec::kTagged,
          .section_open = "<｜tool_calls_begin｜>",
          .open = open,
          .name_close = "\">\n",
          .close = "<｜tool_call_end｜>",
          .section_close = "<｜tool_calls_end｜>",
          .tags = {.key_open = "<steptml:parameter name=\"",
                   .key_close = "\">",
                   .value_close = "</steptml:parameter>\n",
                   .end = "</steptml:invoke>"}};
}

CallForm deepseek(std::string_view open, std::string_view name_close, std::string_view close,
                  std::string_view separator) {
  return {.codec = Codec::kNamedJson,
          .section_open = "<｜tool▁calls▁begin｜>",
          .open = open,
          .name_close = name_close,
          .close = close,
          .separator = separator,
          .section_close = "<｜tool▁calls▁end｜>"};
}

CallForm kimi() {
  return {.codec = Codec::kNamedJson,
          .section_open = "<|tool_calls_section_begin|>",
          .open = "<|tool_call_begin|>",
          .name_close = "<|tool_call_argument_begin|>",
          .close = "<|tool_call_end|>",
          .section_close = "<|tool_calls_section_end|>"};
}

std::vector<Dialect> make_dialects() {
  using enum Trust;
  const std::vector<std::string_view> chatml_stops = {"<|im_end|>", "<|endoftext|>"};
  const std::vector<std::string_view> glm_stops = {"<|observation|>", "<|user|>", "<|endoftext|>"};
  const std::vector<std::string_view> deepseek_stops = {"<｜end▁of▁sentence｜>"};
  return {
      {.name = "gemma4",
       .signs = {{"<|tool_call>"}},
       .reasoning =
           {.open = {"<|channel>"}, .close = {"<channel|>"}, .label = "thought", .before_close = "\n"},
       .forms = {gemma("<|tool_call>call:", "<tool_call|>"),
                 with(kNearMiss, gemma("<|tool_call>", "<tool_call|>")),
                 with(kNearMiss, json_object("<|tool_call>", "<tool_call|>")),
                 with(kNearMiss, gemma("<tool_call:", ">")),
                 with(kNearMiss, gemma("<tool_call>call:", "</tool_call>")),
                 with(kNearMiss, gemma("call:", "<tool_call|>"), Place::kLineStart),
                 with(kNearMiss, hermes())},
       .stops = {"<turn|>", "<|tool_response>", "<eos>"},
       .noise = {kGemmaQuote, "<tool_response|>", "<|think|>"},
       .calls_end_reasoning = true},
      // Its headers have a reader and a grammar of their own.
      {.name = "harmony",
       .aliases = {"openai"},
       .signs = {{harmony::kChannel, harmony::kMessage}},
       .reasoning = {.open = {"<|channel|>analysis<|message|>"}, .close = {std::string(harmony::kEnd)}},
       .stops = {harmony::kReturn, harmony::kCall},
       .noise = {harmony::kStart, harmony::kConstrain},
       .one_call = true},
      {.name = "seed_oss",
       .signs = {{"<seed:tool_call>"}},
       .reasoning = {.open = {"<seed:think>"}, .close = {"</seed:think>"}},
       .forms = {seed_function()},
       .stops = {"<seed:eos>"}},
      {.name = "qwen3_coder",
       .aliases = {"qwen3_xml", "step3p5", "mimo"},
       .signs = {{"<function=", "<parameter="}},
       .reasoning = think(),
       .forms = {qwen_function("<tool_call>\n<function="), with(kNearMiss, qwen_function("<function=")),
                 with(kNearMiss, hermes())},
       .stops = chatml_stops,
       .calls_end_reasoning = true},
      {.name = "deepseek_v32",
       .signs = {{"｜DSML｜", "function_calls"}},
       .reasoning = think("", ""),
       .forms = {dsml("<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>")},
       .stops = deepseek_stops},
      {.name = "deepseek_v4",
       .signs = {{"｜DSML｜"}},
       .reasoning = think("", ""),
       .forms = {dsml("<｜DSML｜tool_calls>\n", "\n</｜DSML｜tool_calls>")},
       .stops = deepseek_stops},
      {.name = "deepseek_v3",
       .signs = {{"<｜tool▁calls▁begin｜>", "```json"}},
       .reasoning = think(),
       .forms = {deepseek("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n",
                          "\n```<｜tool▁call▁end｜>", "\n")},
       .stops = deepseek_stops},
      {.name = "deepseek_v31",
       .signs = {{"<｜tool▁calls▁begin｜>"}},
       .reasoning = think("", ""),
       .forms = {deepseek("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "")},
       .stops = deepseek_stops},
      {.name = "step3",
       .signs = {{"<steptml:invoke"}},
       .reasoning = think("\n", "\n"),
       .forms = {step3("<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name=\""),
                 step3("<｜tool_call_begin｜><steptml:invoke name=\"")}},
      {.name = "kimi_k2",
       .signs = {{"<|tool_calls_section_begin|>"}},
       .reasoning = think("", ""),
       .forms = {kimi()},
       .stops = {"<|im_end|>"},
       .ids = CallIds::kInName,
       .calls_end_reasoning = true},
      {.name = "minimax_m2",
       .signs = {{"<minimax:tool_call>"}},
       .reasoning = think(),
       .forms = {minimax_invoke()}},
      {.name = "longcat",
       .signs = {{"<longcat_tool_call>"}},
       .reasoning = {.open = {"<longcat_think>"}, .close = {"</longcat_think>"}, .before_close = "\n"},
       .forms = {json_object("<longcat_tool_call>\n", "\n</longcat_tool_call>")}},
      {.name = "glm47",
       .signs = {{"</arg_key><arg_value>"}},
       .reasoning = think("", ""),
       .forms = {glm(false)},
       .stops = glm_stops},
      {.name = "glm45",
       .signs = {{"<arg_key>"}},
       .reasoning = think("", "\n"),
       .forms = {glm(true)},
       .stops = glm_stops},
      {.name = "gigachat3",
       .signs = {{"<|role_sep|>"}},
       .forms = {json_object("<|function_call|>", ""),
                 with(kUnmarked, json_object("<|message_sep|>\n\nfunction call<|role_sep|>\n", ""))},
       .one_call = true},
      {.name = "granite-20b-fc",
       .signs = {{"<|function_call_library|>"}},
       .forms = {json_object("<function_call> ", "")}},
      {.name = "granite",
       .signs = {{"<|start_of_role|>", "<|tool_call|>"}},
       .reasoning = {.open = {"<think>", "Here is my thought process:", "Here's my thought process:"},
                     .close = {"</think>", "Here is my response:", "Here's my response:"}},
       .forms = {json_array("<|tool_call|>[", "]"), json_array("<tool_call>[", "]")},
       .answer_open = {"<response>"},
       .answer_close = {"</response>"}},
      {.name = "internlm",
       .signs = {{"<|action_start|><|plugin|>"}},
       .forms = {{.open = "<|action_start|><|plugin|>\n",
                  .close = "<|action_end|>",
                  .separator = "\n",
                  .arguments_key = "parameters"}}},
      {.name = "mistral",
       .signs = {{"[TOOL_CALLS]"}},
       .reasoning = {.open = {"[THINK]"}, .close = {"[/THINK]"}},
       .forms = {{.codec = Codec::kNamedJson, .open = "[TOOL_CALLS]", .name_close = "[ARGS]"},
                 json_array("[TOOL_CALLS][", "]")},
       .ids = CallIds::kNineLetters},
      {.name = "llama4_pythonic",
       .signs = {{"<|python_start|>"}},
       .forms = {python_list(), python("<|python_start|>[", ", ", "]<|python_end|>")}},
      {.name = "llama3_json",
       .aliases = {"llama4_json"},
       .signs = {{"<|start_header_id|>ipython"}, {"<|header_start|>"}},
       .forms = {with(kUnmarked, llama_json(""), Place::kAnswerStart), llama_json("<|python_tag|>")},
       .stops = {"<|eot_id|>", "<|eom_id|>"}},
      {.name = "pythonic", .forms = {python_list()}},
      {.name = "lfm2",
       .signs = {{"<|tool_call_start|>"}},
       .forms = {python("<|tool_call_start|>[", ", ", "]<|tool_call_end|>")}},
      {.name = "olmo3",
       .signs = {{"<function_calls>"}},
       .reasoning = think(),
       .forms = {python("<function_calls>", "\n", "</function_calls>")}},
      {.name = "phi4_mini_json",
       .signs = {{"functools["}},
       .forms = {with(kUnmarked, json_array("functools[", "]"))}},
      {.name = "xlam",
       .signs = {{"xLAM"}},
       .reasoning = think(),
       .forms = {with(kUnmarked, json_array("[", "]"), Place::kAnswerStart),
                 with(kUnmarked, json_array("```json\n[", "]\n```")), json_array("[TOOL_CALLS][", "]"),
                 json_array("<tool_call>[", "]</tool_call>")}},
      {.name = "hunyuan_a13b",
       .signs = {{"<|extra_0|>", "<tool_calls>"}},
       .reasoning = think("\n", "\n"),
       .forms = {json_array("<tool_calls>[", "]</tool_calls>")},
       .answer_open = {"<answer>", "助手："},
       .answer_close = {"</answer>"}},
      {.name = "minimax",
       .signs = {{"<beginning_of_sentence>", "<tool_calls>"}},
       .reasoning = think(),
       .forms = {{.section_open = "<tool_calls>\n", .separator = "\n", .section_close = "\n</tool_calls>"}}},
      {.name = "jamba",
       .signs = {{"<tool_calls>"}},
       .forms = {{.section_open = "<tool_calls>[\n    ",
                  .separator = ",\n    ",
                  .section_close = "\n]</tool_calls>"}}},
      {.name = "ernie45",
       .signs = {{"<response>", "<tool_call>"}},
       .reasoning = think(),
       .forms = {hermes()},
       .answer_open = {"<response>"},
       .answer_close = {"</response>"}},
      {.name = "hermes",
       .aliases = {"granite4"},
       .signs = {{"<tool_call>"}},
       .reasoning = think(),
       .forms = {hermes(), with(kNearMiss, json_object("<tools>", "</tools>")),
                 with(kNearMiss, qwen_function("<tool_call>\n<function=")),
                 with(kNearMiss, json_object("", "</tool_call>"), Place::kLineStart)},
       .stops = chatml_stops,
       .calls_end_reasoning = true},
      {.name = "none", .forms = {hermes()}},
  };
}

}  // namespace

std::span<const Dialect> dialects() {
  static const std::vector<Dialect> all = make_dialects();
  return all;
}

std::span<const NamedReasoning> reasoning_parsers() {
  static constexpr NamedReasoning kAll[] = {{"deepseek_r1", "deepseek_v3"},
                                            {"deepseek_v3", "deepseek_v31"},
                                            {"deepseek_v4", "deepseek_v4"},
                                            {"ernie45", "ernie45"},
                                            {"gemma4", "gemma4"},
                                            {"glm45", "glm45"},
                                            {"glm47", "glm47"},
                                            {"granite", "granite"},
                                            {"holo2", "hermes"},
                                            {"hunyuan_a13b", "hunyuan_a13b"},
                                            {"kimi_k2", "kimi_k2"},
                                            {"mimo", "hermes"},
                                            {"minimax_m2", "minimax_m2"},
                                            {"minimax_m2_append_think", "minimax_m2"},
                                            {"mistral", "mistral"},
                                            {"nemotron_v3", "hermes"},
                                            {"olmo3", "olmo3"},
                                            {"openai_gptoss", "harmony"},
                                            {"qwen3", "hermes"},
                                            {"seed_oss", "seed_oss"},
                                            {"step3", "step3"},
                                            {"step3p5", "hermes"}};
  return kAll;
}

}  // namespace sluice::chat
