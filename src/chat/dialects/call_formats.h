// The reasoning markers and tool call formats that the dialect table is built from.
#pragma once

#include "chat/dialects/dialect.h"

namespace sluice::chat::call_formats {

inline ReasoningMarkers think(const char* before_close = "\n", const char* after_close = "\n\n") {
  return {
      .open = {"<think>"}, .close = {"</think>"}, .before_close = before_close, .after_close = after_close};
}

inline ToolCallFormat json_object(std::string_view open, std::string_view close) {
  return {.open = open, .close = close, .separator = "\n"};
}

inline ToolCallFormat json_array(std::string_view open, std::string_view close) {
  return {.section_open = open, .separator = ", ", .section_close = close};
}

inline ToolCallFormat python(std::string_view open, std::string_view separator, std::string_view close) {
  return {.syntax = ArgumentSyntax::kPython,
          .section_open = open,
          .separator = separator,
          .section_close = close};
}

inline ToolCallFormat with(Confidence confidence, ToolCallFormat format, Place place = Place::kAnywhere) {
  format.confidence = confidence;
  format.place = place;
  return format;
}

inline ToolCallFormat hermes() { return json_object("<tool_call>\n", "\n</tool_call>"); }

inline ToolCallFormat llama_json(std::string_view open) {
  return {.section_open = open, .separator = "; ", .arguments_key = "parameters"};
}

inline ToolCallFormat python_list() {
  return with(Confidence::kAmbiguous, python("[", ", ", "]"), Place::kAnswerStart);
}

inline ToolCallFormat gemma(std::string_view open, std::string_view close) {
  return {.syntax = ArgumentSyntax::kGemma, .open = open, .close = close};
}

inline ToolCallFormat qwen_function(std::string_view open, std::string_view close = "\n</tool_call>") {
  return {.syntax = ArgumentSyntax::kTagged,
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

// <function=NAME>{...}</function>, which mixes Qwen's tags with JSON. Llama 3.1 can be asked to write it.
inline ToolCallFormat function_with_json(std::string_view open) {
  return {.syntax = ArgumentSyntax::kNamedJson,
          .open = open,
          .name_close = ">",
          .close = "</function>",
          .confidence = Confidence::kNearMiss};
}

inline ToolCallFormat seed_function() {
  ToolCallFormat format = qwen_function("<seed:tool_call>\n<function=", "\n</seed:tool_call>");
  format.tags.key_close = ">";
  format.tags.value_close = "</parameter>\n";
  format.tags.closer_may_be_data = false;
  return format;
}

inline ToolCallFormat glm(bool line_feeds) {
  return {.syntax = ArgumentSyntax::kTagged,
          .open = "<tool_call>",
          .name_close = line_feeds ? "\n" : "",
          .separator = line_feeds ? "\n" : "",
          .tags = {.key_open = "<arg_key>",
                   .key_close = line_feeds ? "</arg_key>\n<arg_value>" : "</arg_key><arg_value>",
                   .value_close = line_feeds ? "</arg_value>\n" : "</arg_value>",
                   .end = "</tool_call>"}};
}

inline ToolCallFormat dsml(std::string_view open, std::string_view close) {
  return {.syntax = ArgumentSyntax::kTagged,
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

inline ToolCallFormat spaced_dsml(std::string_view open, std::string_view close) {
  ToolCallFormat format = dsml(open, close);
  format.open = "<｜DSML｜ invoke name=\"";
  format.tags.key_open = "<｜DSML｜ parameter name=\"";
  format.tags.value_close = "</｜DSML｜ parameter>\n";
  format.tags.end = "</｜DSML｜ invoke>";
  return format;
}

inline ToolCallFormat invoke(std::string_view open, std::string_view close) {
  return {.syntax = ArgumentSyntax::kTagged,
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

inline ToolCallFormat step3(std::string_view open) {
  return {.syntax = ArgumentSyntax::kTagged,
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

inline ToolCallFormat deepseek(std::string_view open, std::string_view name_close, std::string_view close,
                               std::string_view separator) {
  return {.syntax = ArgumentSyntax::kNamedJson,
          .section_open = "<｜tool▁calls▁begin｜>",
          .open = open,
          .name_close = name_close,
          .close = close,
          .separator = separator,
          .section_close = "<｜tool▁calls▁end｜>"};
}

inline ToolCallFormat kimi() {
  return {.syntax = ArgumentSyntax::kNamedJson,
          .section_open = "<|tool_calls_section_begin|>",
          .open = "<|tool_call_begin|>",
          .name_close = "<|tool_call_argument_begin|>",
          .close = "<|tool_call_end|>",
          .section_close = "<|tool_calls_section_end|>"};
}

inline ToolCallFormat hunyuan_pairs() {
  ToolCallFormat format = glm(true);
  format.section_open = "<tool_calls>\n";
  format.name_close = "<tool_sep>\n";
  format.section_close = "\n</tool_calls>";
  return format;
}

inline ToolCallFormat horizon_pairs() {
  return {.syntax = ArgumentSyntax::kTagged,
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

inline ToolCallFormat plamo() {
  return {.syntax = ArgumentSyntax::kNamedJson,
          .section_open = "<|plamo:begin_tool_requests:plamo|>",
          .open = "<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>",
          .name_close =
              "<|plamo:end_tool_name:plamo|><|plamo:begin_tool_arguments:plamo|>"
              "<|plamo:constrain|>json<|plamo:msg|>",
          .close = "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
          .section_close = "<|plamo:end_tool_requests:plamo|>"};
}

inline ToolCallFormat apertus() {
  return {.syntax = ArgumentSyntax::kNamedJson,
          .section_open = "<|tools_prefix|>[",
          .open = "{\"",
          .name_close = "\": ",
          .close = "}",
          .separator = ", ",
          .section_close = "]<|tools_suffix|>"};
}

}  // namespace sluice::chat::call_formats
