// The markers and call forms that the table of dialects is made of.
#pragma once

#include "chat/dialects/dialect.h"

namespace sluice::chat::forms {

inline ReasoningMarkers think(const char* before_close = "\n", const char* after_close = "\n\n") {
  return {
      .open = {"<think>"}, .close = {"</think>"}, .before_close = before_close, .after_close = after_close};
}

inline CallForm json_object(std::string_view open, std::string_view close) {
  return {.open = open, .close = close, .separator = "\n"};
}

inline CallForm json_array(std::string_view open, std::string_view close) {
  return {.section_open = open, .separator = ", ", .section_close = close};
}

inline CallForm python(std::string_view open, std::string_view separator, std::string_view close) {
  return {.codec = Codec::kPython, .section_open = open, .separator = separator, .section_close = close};
}

inline CallForm with(Trust trust, CallForm form, Place place = Place::kAnywhere) {
  form.trust = trust;
  form.place = place;
  return form;
}

inline CallForm hermes() { return json_object("<tool_call>\n", "\n</tool_call>"); }

inline CallForm llama_json(std::string_view open) {
  return {.section_open = open, .separator = "; ", .arguments_key = "parameters"};
}

inline CallForm python_list() { return with(Trust::kUnmarked, python("[", ", ", "]"), Place::kAnswerStart); }

inline CallForm gemma(std::string_view open, std::string_view close) {
  return {.codec = Codec::kGemma, .open = open, .close = close};
}

inline CallForm qwen_function(std::string_view open, std::string_view close = "\n</tool_call>") {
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

inline CallForm seed_function() {
  CallForm form = qwen_function("<seed:tool_call>\n<function=", "\n</seed:tool_call>");
  form.tags.key_close = ">";
  form.tags.value_close = "</parameter>\n";
  form.tags.closer_may_be_data = false;
  return form;
}

inline CallForm glm(bool line_feeds) {
  return {.codec = Codec::kTagged,
          .open = "<tool_call>",
          .name_close = line_feeds ? "\n" : "",
          .separator = line_feeds ? "\n" : "",
          .tags = {.key_open = "<arg_key>",
                   .key_close = line_feeds ? "</arg_key>\n<arg_value>" : "</arg_key><arg_value>",
                   .value_close = line_feeds ? "</arg_value>\n" : "</arg_value>",
                   .end = "</tool_call>"}};
}

inline CallForm dsml(std::string_view open, std::string_view close) {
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

inline CallForm spaced_dsml(std::string_view open, std::string_view close) {
  CallForm form = dsml(open, close);
  form.open = "<｜DSML｜ invoke name=\"";
  form.tags.key_open = "<｜DSML｜ parameter name=\"";
  form.tags.value_close = "</｜DSML｜ parameter>\n";
  form.tags.end = "</｜DSML｜ invoke>";
  return form;
}

inline CallForm invoke(std::string_view open, std::string_view close) {
  return {.codec = Codec::kTagged,
          .section_open = open,
          .open = "<invoke name=\"",
          .name_close = "\">\n",
          .separator = "\n",
          .section_close = close,
          .tags = {.key_open = "<parameter name=\"",
                   .key_close = "\">",
                   .value_close = "</parameter>\n",
                   .end = "</invoke>"}};
}

inline CallForm step3(std::string_view open) {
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

inline CallForm deepseek(std::string_view open, std::string_view name_close, std::string_view close,
                         std::string_view separator) {
  return {.codec = Codec::kNamedJson,
          .section_open = "<｜tool▁calls▁begin｜>",
          .open = open,
          .name_close = name_close,
          .close = close,
          .separator = separator,
          .section_close = "<｜tool▁calls▁end｜>"};
}

inline CallForm kimi() {
  return {.codec = Codec::kNamedJson,
          .section_open = "<|tool_calls_section_begin|>",
          .open = "<|tool_call_begin|>",
          .name_close = "<|tool_call_argument_begin|>",
          .close = "<|tool_call_end|>",
          .section_close = "<|tool_calls_section_end|>"};
}

inline CallForm hunyuan_pairs() {
  CallForm form = glm(true);
  form.section_open = "<tool_calls>\n";
  form.name_close = "<tool_sep>\n";
  form.section_close = "\n</tool_calls>";
  return form;
}

inline CallForm horizon_pairs() {
  return {.codec = Codec::kTagged,
          .section_open = "<ifm|tool_calls>\n",
          .open = "<ifm|tool_call>",
          .name_close = "\n",
          .separator = "\n",
          .section_close = "\n</ifm|tool_calls>",
          .tags = {.key_open = "<ifm|arg_key>",
                   .key_close = "</ifm|arg_key>\n<ifm|arg_value>",
                   .value_close = "</ifm|arg_value>\n",
                   .end = "</ifm|tool_call>"}};
}

inline CallForm plamo() {
  return {.codec = Codec::kNamedJson,
          .section_open = "<|plamo:begin_tool_requests:plamo|>",
          .open = "<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>",
          .name_close =
              "<|plamo:end_tool_name:plamo|><|plamo:begin_tool_arguments:plamo|>"
              "<|plamo:constrain|>json<|plamo:msg|>",
          .close = "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
          .section_close = "<|plamo:end_tool_requests:plamo|>"};
}

inline CallForm apertus() {
  return {.codec = Codec::kNamedJson,
          .section_open = "<|tools_prefix|>[",
          .open = "{\"",
          .name_close = "\": ",
          .close = "}",
          .separator = ", ",
          .section_close = "]<|tools_suffix|>"};
}

}  // namespace sluice::chat::forms
