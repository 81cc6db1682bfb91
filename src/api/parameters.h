// Request fields that several APIs share.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "api/content.h"
#include "api/field.h"
#include "api/writer.h"
#include "sluice/generate_request.h"

namespace sluice::api {

// SamplingParams, stop conditions, structured output and scheduling, under vLLM's field names. The output
// length limit and logprobs are left to each API, because their names differ.
GenerateRequest read_parameters(const Field& body);

// Rejects fields that cannot be ignored without changing the output that the client asked for. An empty or
// false value is accepted.
void refuse_unsupported(const Field& body, std::initializer_list<const char*> keys);

std::vector<std::string> read_stops(const Field& stops);
std::string read_cache_salt(const Field& body);
// What a reply's id ends in: the client's own id, from its header or its body, or else a random one.
std::string reply_id(const Field& body, const Context& context);

// Of two fields with one meaning, the first that is present. Both are checked.
std::string_view either_text(const Field& first, const Field& second);

// `response_format`, Responses' `text.format` or Anthropic's `output_config.format`. Keeps `format` as it is
// when the field asks for plain text.
void read_response_format(const Field& field, OutputFormat& format);

// vLLM's fields for the chat template, for images and for thinking. Call it once the messages are read.
void read_template_fields(const Field& body, std::string_view chat_template, Conversation& conversation);

// The body's `chat_template_kwargs`, with `key` added unless it is there.
std::string template_kwargs_with(const Field& body, std::string_view key, json::value value);

// From an object that has `name`, `description`, `strict`, and a schema under `schema_key`.
Tool read_tool(const Field& definition, std::string_view schema_key);

// Maps a `tool_choice` object to the names, as the model sees them, of the one or more tools it selects.
using ChosenNames = std::function<std::vector<std::string>(const Field& choice)>;

// The string and object forms of both OpenAI APIs. May take tools out of the conversation.
void read_openai_tool_choice(const Field& body, Conversation& conversation, const ChosenNames& chosen_names);

// How a deferred tool is shown to the model, at the place in the conversation that loads it.
std::string tool_definition(const Tool& tool);

// The request's own chat template, or empty.
std::string_view request_template(const Field& body);

// The members of `mm_processor_kwargs` that set an image's size, as a JSON object, or empty.
std::string read_image_sizes(const Field& kwargs);

}  // namespace sluice::api
