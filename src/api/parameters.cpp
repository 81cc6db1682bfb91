#include "api/parameters.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "base/limits.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

using Kind = OutputFormat::Kind;

std::optional<uint64_t> read_seed(const Field& seed) {
  if (!seed) return std::nullopt;
  const json::value number = seed.numeric();
  if (number.is_uint64()) return number.get_uint64();
  json::error_code error;
  const auto value = number.to_number<int64_t>(error);
  if (error) seed.refuse("an integer");
  return value == -1 ? std::nullopt : std::optional(static_cast<uint64_t>(value));
}

std::vector<std::pair<int32_t, float>> read_logit_bias(const Field& field) {
  std::vector<std::pair<int32_t, float>> biases;
  if (!field) return biases;
  if (!field.is_object() || field.value().get_object().size() > limits::kTokenList) {
    field.refuse(fmt::format("an object within the limit of {} entries", limits::kTokenList));
  }
  for (const auto& entry : field.value().get_object()) {
    const std::string_view key = entry.key();
    int32_t token = -1;
    if (std::from_chars(key.begin(), key.end(), token).ptr != key.end() || token < 0) {
      throw RequestError(field.path(),
                         fmt::format("{} has the key {}, not a token id", field.path(), excerpt(key)));
    }
    biases.emplace_back(token, std::clamp(*field[key].required().number(-1e30, 1e30), -100.0F, 100.0F));
  }
  return biases;
}

RepetitionDetection read_repetition(const Field& field) {
  RepetitionDetection detection;
  detection.max_pattern_size = field["max_pattern_size"].integer(0, limits::kRepetitionPattern).value_or(0);
  const bool on = detection.max_pattern_size > 0;
  const int longest = on ? detection.max_pattern_size : limits::kRepetitionPattern;
  detection.min_pattern_size = field["min_pattern_size"].integer(0, longest).value_or(0);
  if (on) field["min_count"].required();
  detection.min_count = field["min_count"].integer(on ? 2 : 0, limits::kRepetitionPattern).value_or(0);
  return detection;
}

SamplingParams read_sampling(const Field& body) {
  SamplingParams sampling;
  sampling.temperature = body["temperature"].number(0, 1000);
  if (const auto top_k = body["top_k"].integer(-1)) sampling.top_k = std::max(*top_k, 0);
  sampling.top_p = body["top_p"].number(0, 1);
  if (sampling.top_p == 0.0F) body["top_p"].refuse("above 0");
  sampling.min_p = body["min_p"].number(0, 1);
  sampling.presence_penalty = body["presence_penalty"].number(-2, 2);
  sampling.frequency_penalty = body["frequency_penalty"].number(-2, 2);
  sampling.repetition_penalty = body["repetition_penalty"].number(0.001, 1000);
  sampling.seed = read_seed(body["seed"]);
  sampling.logit_bias = read_logit_bias(body["logit_bias"]);
  sampling.stop = read_stops(body["stop"]);
  sampling.stop_token_ids = body["stop_token_ids"].token_ids(limits::kTokenList);
  sampling.ignore_eos = body["ignore_eos"].boolean().value_or(false);
  sampling.include_stop_str_in_output = body["include_stop_str_in_output"].boolean().value_or(false);
  sampling.skip_special_tokens = body["skip_special_tokens"].boolean().value_or(true);
  sampling.min_tokens = body["min_tokens"].integer(0).value_or(0);
  sampling.prompt_logprobs = body["prompt_logprobs"].integer(-1);
  sampling.allowed_token_ids = body["allowed_token_ids"].token_ids();
  if (const Field words = body["bad_words"]; words.value() != "") sampling.bad_words = read_stops(words);
  sampling.logprob_token_ids = body["logprob_token_ids"].token_ids(limits::kLogprobTokens);
  sampling.repetition = read_repetition(body["repetition_detection"]);
  return sampling;
}

void set_format(OutputFormat& format, Kind kind, const Field& field) {
  if (!field) return;
  if (format.kind != Kind::kText) {
    throw RequestError(field.path(), fmt::format("{} cannot be used with {}", field.path(), format.field));
  }
  format.kind = kind;
  format.field = field.path();
  if (kind == Kind::kChoice) {
    for (const Field& choice : field.items(limits::kTokenList))
      format.choices.emplace_back(choice.required().text());
    if (format.choices.empty()) field.refuse("an array of at least one string");
  } else if (kind != Kind::kJsonObject) {
    const bool is_json = kind == Kind::kJsonSchema || kind == Kind::kStructuralTag;
    format.definition = is_json && !field.is_string() ? field.object_text() : field.text();
  }
  size_t bytes = format.definition.size();
  for (const std::string& choice : format.choices) bytes += choice.size();
  if (bytes > limits::kFormatBytes)
    field.refuse(fmt::format("within the limit of {} bytes", limits::kFormatBytes));
}

OutputFormat read_structured_outputs(const Field& body) {
  OutputFormat format;
  const Field outputs = body["structured_outputs"];
  for (const auto& [name, kind] :
       {std::pair{"json", Kind::kJsonSchema}, std::pair{"regex", Kind::kRegex},
        std::pair{"choice", Kind::kChoice}, std::pair{"grammar", Kind::kGrammar}}) {
    set_format(format, kind, outputs[name]);
    set_format(format, kind, body[fmt::format("guided_{}", name)]);
  }
  if (outputs["json_object"].boolean().value_or(false))
    set_format(format, Kind::kJsonObject, outputs["json_object"]);
  set_format(format, Kind::kStructuralTag, outputs["structural_tag"]);
  format.disable_any_whitespace = outputs["disable_any_whitespace"].boolean().value_or(false);
  format.disable_additional_properties = outputs["disable_additional_properties"].boolean().value_or(false);
  read_response_format(body["response_format"], format);
  return format;
}

// A template that has no place for them gets them in the system message.
void read_documents(const Field& body, std::string_view chat_template, Conversation& conversation) {
  const Field documents = body["documents"];
  std::string listed;
  for (const Field& document : documents.items(limits::kMessages))
    append_line(listed, document.required().object_text());
  if (listed.empty()) return;
  if (chat_template.find("documents") != std::string_view::npos) {
    conversation.template_kwargs = template_kwargs_with(body, "documents", documents.value());
    return;
  }
  std::vector<Message>& messages = conversation.messages;
  if (messages.empty() || messages.front().role != Role::kSystem)
    messages.insert(messages.begin(), {Role::kSystem});
  append_line(messages.front().content, "Documents:\n" + listed);
}

}  // namespace

std::string read_image_sizes(const Field& kwargs) {
  const Field size = kwargs["size"];
  json::object sizes;
  for (const auto& [key, field] :
       {std::pair{"min_pixels", kwargs["min_pixels"].or_else(size["shortest_edge"])},
        std::pair{"max_pixels", kwargs["max_pixels"].or_else(size["longest_edge"])},
        std::pair{"max_soft_tokens", kwargs["max_soft_tokens"]}}) {
    if (const std::optional<int> value = field.integer(1, 1 << 27)) sizes[key] = *value;
  }
  return sizes.empty() ? "" : to_json(std::move(sizes));
}

void refuse_unsupported(const Field& body, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const Field field = body[key];
    const json::value& value = field.value();
    if (!field || value == false || value == "" || value == json::array()) continue;
    throw RequestError(field.path(), field.path() + " is not supported in a request; leave it out");
  }
}

GenerateRequest read_parameters(const Field& body) {
  refuse_unsupported(body, {"logits_processors", "prompt_embeds", "moderation"});
  GenerateRequest request;
  request.sampling = read_sampling(body);
  request.format = read_structured_outputs(body);
  request.truncation.tokens = body["truncate_prompt_tokens"].integer(-1).value_or(0);
  request.truncation.keep_start = body["truncation_side"].one_of({"left", "right"}) == "right";
  request.cache_salt = read_cache_salt(body);
  request.priority = body["priority"].integer().value_or(0);
  request.stream_interval = body["stream_interval"].integer(1);
  request.use_beam_search = body["use_beam_search"].boolean().value_or(false);
  request.length_penalty = body["length_penalty"].number(-1e30, 1e30).value_or(1);
  return request;
}

std::vector<std::string> read_stops(const Field& stops) {
  std::vector<std::string> texts;
  for (const Field& stop : stops.is_string() ? std::vector{stops} : stops.items(limits::kStops)) {
    if (stop.text().empty() || stop.text().size() > limits::kStopBytes) {
      stop.refuse(fmt::format("a string of 1 to {} bytes", limits::kStopBytes));
    }
    texts.emplace_back(stop.text());
  }
  return texts;
}

std::string read_cache_salt(const Field& body) {
  const Field salt = body["cache_salt"];
  if (salt.text().size() > limits::kSaltBytes)
    salt.refuse(fmt::format("within the limit of {} bytes", limits::kSaltBytes));
  return std::string(salt.text());
}

std::string reply_id(const Field& body, const Context& context) {
  constexpr size_t kMaxBytes = 256;
  std::string_view given = body["request_id"].text();
  if (!context.request_id.empty()) given = context.request_id;
  return given.empty() ? random_id() : std::string(given.substr(0, kMaxBytes));
}

std::string_view either_text(const Field& first, const Field& second) {
  const std::string_view fallback = second.text();
  return first ? first.text() : fallback;
}

void read_response_format(const Field& field, OutputFormat& format) {
  if (!field) return;
  const std::string_view type =
      field["type"].required().one_of({"text", "json_object", "json_schema", "structural_tag"});
  if (type == "text") return;
  if (type == "structural_tag") return set_format(format, Kind::kStructuralTag, field);
  const Field named = field["json_schema"];
  // A schema is always enforced, so the log must not say that `strict` is ignored.
  named.or_else(field)["strict"];
  // Chat Completions lets a named format go without its schema.
  if (type == "json_object" || (named["name"] && !named["schema"])) {
    set_format(format, Kind::kJsonObject, field);
  } else {
    set_format(format, Kind::kJsonSchema, named.or_else(field)["schema"].required());
  }
}

std::string template_kwargs_with(const Field& body, std::string_view key, json::value value) {
  const Field given = body["chat_template_kwargs"];
  json::object kwargs = given.object_text().empty() ? json::object() : given.value().get_object();
  kwargs.emplace(key, std::move(value));
  return to_json(std::move(kwargs));
}

std::string_view request_template(const Field& body) {
  const Field field = body["chat_template"];
  if (field.value() == false) return {};
  if (field.text().size() > limits::kTemplateBytes)
    field.refuse(fmt::format("within the limit of {} bytes", limits::kTemplateBytes));
  return field.text();
}

void read_template_fields(const Field& body, std::string_view chat_template, Conversation& conversation) {
  conversation.template_kwargs = body["chat_template_kwargs"].object_text();
  conversation.chat_template = request_template(body);
  read_documents(body, conversation.chat_template.empty() ? chat_template : conversation.chat_template,
                 conversation);
  conversation.mm_processor_kwargs = read_image_sizes(body["mm_processor_kwargs"]);
  conversation.continue_final_message = body["continue_final_message"].boolean().value_or(false);
  const Field add_prompt = body["add_generation_prompt"];
  conversation.add_generation_prompt = add_prompt.boolean().value_or(!conversation.continue_final_message);
  if (conversation.add_generation_prompt && conversation.continue_final_message) {
    add_prompt.refuse("false with continue_final_message");
  }
  conversation.thinking.effort = either_text(body["reasoning_effort"], body["reasoning"]["effort"]);
  if (const auto budget = body["thinking_token_budget"].integer(-1); budget >= 0) {
    conversation.thinking.token_budget = budget;
  }
}

Tool read_tool(const Field& definition, std::string_view schema_key) {
  Tool tool;
  tool.name = definition["name"].required().text();
  if (tool.name.empty()) definition["name"].refuse("a name");
  tool.description = definition["description"].text();
  tool.parameters = definition[schema_key].object_text();
  tool.strict = definition["strict"].boolean().value_or(false);
  return tool;
}

void read_openai_tool_choice(const Field& body, Conversation& conversation, const ChosenNames& chosen_names) {
  using Mode = ToolChoice::Mode;
  ToolChoice& choice = conversation.tool_choice;
  choice.parallel = body["parallel_tool_calls"].boolean().value_or(true);
  const Field field = body["tool_choice"];
  if (field.is_object() && field["type"].text() != "allowed_tools") {
    choice.mode = Mode::kNamed;
    choice.name = chosen_names(field).front();
    return;
  }
  const Field allowed = field.is_object() ? field["allowed_tools"].or_else(field) : field;
  const std::string_view mode =
      (field.is_object() ? allowed["mode"] : field).one_of({"auto", "none", "required"});
  choice.mode = mode == "none" ? Mode::kNone : mode == "required" ? Mode::kRequired : Mode::kAuto;
  if (!field.is_object()) return;
  std::set<std::string> names;
  for (const Field& tool : allowed["tools"].items(limits::kTools)) {
    for (std::string& name : chosen_names(tool.required())) names.insert(std::move(name));
  }
  std::erase_if(conversation.tools, [&](const Tool& tool) { return !names.contains(tool.name); });
}

std::string tool_definition(const Tool& tool) {
  return fmt::format(R"(This tool can now be called: {{"name":{},"description":{},"parameters":{}}})",
                     to_json(json::string(tool.name)), to_json(json::string(tool.description)),
                     tool.parameters.empty() ? "{}" : tool.parameters);
}

}  // namespace sluice::api
