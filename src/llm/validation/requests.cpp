#include "llm/validation/requests.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/limits.h"
#include "llm/validation/checks.h"

namespace sluice::llm {
namespace {

// Each beam runs the encoder again for each token.
constexpr int kSpeechBeamWidth = 8;

void check_not_empty(const std::string& field, size_t count) {
  if (count == 0) refuse(field, "an array of at least one item", "an array of 0 items");
}

void validate_repetition(const RepetitionDetection& detection, const std::string& prefix) {
  const bool on = detection.max_pattern_size > 0;
  check_integer(prefix + "max_pattern_size", detection.max_pattern_size, 0, limits::kRepetitionPattern);
  check_integer(prefix + "min_pattern_size", detection.min_pattern_size, 0,
                on ? detection.max_pattern_size : limits::kRepetitionPattern);
  check_integer(prefix + "min_count", detection.min_count, on ? 2 : 0, limits::kRepetitionPattern);
}

void validate_stops(const std::vector<std::string>& stops, const std::string& field) {
  check_items(field, stops.size(), limits::kStops);
  for (size_t index = 0; index < stops.size(); ++index) {
    if (!stops[index].empty() && stops[index].size() <= limits::kStopBytes) continue;
    refuse(fmt::format("{}[{}]", field, index), fmt::format("a string of 1 to {} bytes", limits::kStopBytes),
           quote(stops[index]));
  }
}

// The salts of LoRA adapters and of API keys start with a byte that UTF-8 never has.
void validate_cache_salt(const std::string& salt) {
  if (salt.size() > limits::kSaltBytes)
    refuse("cache_salt", fmt::format("within the limit of {} bytes", limits::kSaltBytes), quote(salt));
  check_utf8("cache_salt", salt);
}

void validate_format(const OutputFormat& format) {
  check_utf8("format.definition", format.definition);
  if (format.kind == OutputFormat::Kind::kChoice) check_not_empty("format.choices", format.choices.size());
  check_items("format.choices", format.choices.size(), limits::kTokenList);
  size_t bytes = format.definition.size();
  for (const std::string& choice : format.choices) {
    check_utf8("format.choices", choice);
    bytes += choice.size();
  }
  if (bytes > limits::kFormatBytes)
    refuse("format", fmt::format("within the limit of {} bytes", limits::kFormatBytes),
           fmt::format("{} bytes", bytes));
}

void validate_message(const Message& message, const std::string& field) {
  check_utf8(field + ".content", message.content);
  check_utf8(field + ".name", message.name);
  check_utf8(field + ".reasoning", message.reasoning);
  check_utf8(field + ".tool_call_id", message.tool_call_id);
  check_utf8(field + ".template_role", message.template_role);
  check_items(field + ".tool_calls", message.tool_calls.size(), limits::kTools);
  for (const ToolCall& call : message.tool_calls) {
    for (const std::string* text : {&call.id, &call.name, &call.arguments})
      check_utf8(field + ".tool_calls", *text);
  }
}

void validate_tool(const Tool& tool, const std::string& field) {
  if (tool.name.empty()) refuse(field + ".name", "a name", quote(tool.name));
  check_utf8(field + ".name", tool.name);
  check_utf8(field + ".description", tool.description);
  check_json_object(field + ".parameters", tool.parameters);
  check_utf8(field + ".input_format", tool.input_format.definition);
}

void validate_images(const Conversation& conversation) {
  check_items("images", conversation.images.size(), limits::kImages);
  for (size_t index = 0; index < conversation.images.size(); ++index) {
    const std::string& marker = conversation.images[index].marker;
    const auto has_marker = [&](const Message& message) {
      return message.content.find(marker) != std::string::npos;
    };
    if (marker.empty() || std::ranges::none_of(conversation.messages, has_marker))
      refuse(fmt::format("images[{}].marker", index), "part of a message's content", quote(marker));
  }
}

void validate_conversation(const Conversation& conversation) {
  check_not_empty("messages", conversation.messages.size());
  check_items("messages", conversation.messages.size(), limits::kMessages);
  for (size_t index = 0; index < conversation.messages.size(); ++index)
    validate_message(conversation.messages[index], fmt::format("messages[{}]", index));
  check_items("tools", conversation.tools.size(), limits::kTools);
  for (size_t index = 0; index < conversation.tools.size(); ++index)
    validate_tool(conversation.tools[index], fmt::format("tools[{}]", index));
  validate_images(conversation);
  check_utf8("chat_template", conversation.chat_template);
  check_utf8("thinking.effort", conversation.thinking.effort);
  check_integer("thinking.token_budget", conversation.thinking.token_budget, 0);
  check_json_object("template_kwargs", conversation.template_kwargs);
  check_json_object("mm_processor_kwargs", conversation.mm_processor_kwargs);
  if (conversation.add_generation_prompt && conversation.continue_final_message)
    refuse("add_generation_prompt", "false with continue_final_message", "true");
}

// Beams are ranked by the model's own logprobs, so nothing that changes those can apply.
void validate_beam_scores(const SamplingParams& sampling, float length_penalty) {
  check_float("length_penalty", length_penalty, -1e30, 1e30);
  for (const auto& [field, is_set] :
       {std::pair{"presence_penalty", sampling.presence_penalty.value_or(0) != 0},
        {"frequency_penalty", sampling.frequency_penalty.value_or(0) != 0},
        {"repetition_penalty", sampling.repetition_penalty.value_or(1) != 1}}) {
    if (is_set) refuse(field, "left at its default for beam search", "set");
  }
}

void validate_beam_search(const GenerateRequest& request) {
  const SamplingParams& sampling = request.sampling;
  check_integer("n", request.n, 1, limits::kBeamWidth);
  validate_beam_scores(sampling, request.length_penalty);
  check_items("allowed_token_ids", sampling.allowed_token_ids.size(), limits::kLogprobTokens);
  const bool must_call = std::ranges::any_of(request.inputs, [](const Input& input) {
    const auto* conversation = std::get_if<Conversation>(&input);
    return conversation != nullptr && conversation->tool_choice.mode >= ToolChoice::Mode::kRequired;
  });
  for (const auto& [field, is_set] :
       {std::pair{"logit_bias", !sampling.logit_bias.empty()},
        {"bad_words", !sampling.bad_words.empty()},
        {"logprob_token_ids", !sampling.logprob_token_ids.empty()},
        {"return_sampling_mask", sampling.return_sampling_mask},
        {"prompt_logprob_start", sampling.prompt_logprob_start != 0},
        {"prompt_logprob_token_ids", !sampling.prompt_logprob_token_ids.empty()},
        {"response_format", request.format.kind != OutputFormat::Kind::kText},
        {"tool_choice", must_call}}) {
    if (is_set) refuse(field, "left at its default for beam search", "set");
  }
}

}  // namespace

void validate(const SamplingParams& sampling, const std::string& prefix) {
  check_float(prefix + "temperature", sampling.temperature, 0, 1000);
  check_integer(prefix + "top_k", sampling.top_k, -1);
  check_float(prefix + "top_p", sampling.top_p, 0, 1);
  if (sampling.top_p == 0.0F) refuse(prefix + "top_p", "above 0", "0");
  check_float(prefix + "min_p", sampling.min_p, 0, 1);
  check_float(prefix + "presence_penalty", sampling.presence_penalty, -2, 2);
  check_float(prefix + "frequency_penalty", sampling.frequency_penalty, -2, 2);
  check_float(prefix + "repetition_penalty", sampling.repetition_penalty, 0.001, 1000);
  check_items(prefix + "logit_bias", sampling.logit_bias.size(), limits::kTokenList);
  for (const auto& [token, bias] : sampling.logit_bias)
    check_float(fmt::format("{}logit_bias.{}", prefix, token), bias, -1e30, 1e30);
  validate_stops(sampling.stop, prefix + "stop");
  check_items(prefix + "stop_token_ids", sampling.stop_token_ids.size(), limits::kTokenList);
  check_integer(prefix + "min_tokens", sampling.min_tokens, 0);
  check_integer(prefix + "max_tokens", sampling.max_tokens, 0);
  check_integer(prefix + "logprobs", sampling.logprobs, -1);
  check_integer(prefix + "prompt_logprobs", sampling.prompt_logprobs, -1);
  validate_stops(sampling.bad_words, prefix + "bad_words");
  check_items(prefix + "logprob_token_ids", sampling.logprob_token_ids.size(), limits::kLogprobTokens);
  size_t widest = 1;
  for (const std::vector<int32_t>& row : sampling.prompt_logprob_token_ids)
    widest = std::max(widest, row.size());
  check_items(prefix + "prompt_logprob_token_ids", widest * sampling.prompt_logprob_token_ids.size(),
              limits::kPromptLogprobIds);
  validate_repetition(sampling.repetition, prefix + "repetition_detection.");
}

void validate(const GenerateRequest& request) {
  check_not_empty("inputs", request.inputs.size());
  check_items("inputs", request.inputs.size(), limits::kChoices);
  check_integer("n", request.n, 1, limits::kChoices);
  if (request.n * request.inputs.size() > limits::kChoices) {
    refuse("n", fmt::format("such that prompts times n is within the limit of {}", limits::kChoices),
           std::to_string(request.n));
  }
  validate(request.sampling);
  check_integer("truncate_prompt_tokens", request.truncation.tokens, -1);
  check_integer("stream_interval", request.stream_interval, 1);
  if (!request.prompt_token_ids.empty() &&
      (request.inputs.size() > 1 || !std::holds_alternative<Conversation>(request.inputs.front())))
    refuse("prompt_token_ids", "empty unless the input is one conversation", "set");
  check_items("images", request.images.size(), limits::kImages);
  check_json_object("mm_processor_kwargs", request.mm_processor_kwargs);
  const bool has_ids = !request.prompt_token_ids.empty() ||
                       std::holds_alternative<std::vector<int32_t>>(request.inputs.front());
  if (!request.images.empty() && (request.inputs.size() > 1 || !has_ids))
    refuse("images", "empty unless the input is one prompt of token ids", "set");
  if (request.use_beam_search) validate_beam_search(request);
}

void validate(const PoolingRequest& request) {
  check_not_empty("inputs", request.inputs.size());
  check_items("inputs", request.inputs.size(), limits::kPooledInputs);
  const size_t queries = request.queries.size();
  const std::string shown = fmt::format("an array of {} items", queries);
  if (request.task != PoolingTask::kScore && queries > 0)
    refuse("queries", "empty unless the task is to score", shown);
  if (request.task == PoolingTask::kScore && queries != 1 && queries != request.inputs.size())
    refuse("queries", fmt::format("one text, or as many as inputs, which has {}", request.inputs.size()),
           shown);
  for (const auto* list : {&request.inputs, &request.queries}) {
    for (const PoolingInput& input : *list) check_integer("max_tokens", input.max_tokens, 0);
  }
  check_integer("truncate_prompt_tokens", request.truncation.tokens, -1);
  check_integer("dimensions", request.dimensions, 1);
  check_integer("late_chunking_params.chunk_size", request.late_chunk_size, 0);
  if (request.late_chunk_size == 0) return;
  // The ranges are those of the whole text.
  if (request.task != PoolingTask::kTokenEmbed) refuse("task", "token_embed for late chunking", "another");
  if (request.pads) refuse("padding", "do_not_pad for late chunking", "max_length");
  if (request.truncation.tokens != 0)
    refuse("truncate_prompt_tokens", "left out for late chunking", std::to_string(request.truncation.tokens));
}

void validate(const TranscriptionRequest& request) {
  const SamplingParams& sampling = request.sampling;
  check_float("temperature", sampling.temperature, 0, 2);
  check_float("top_p", sampling.top_p, 1e-6, 1);
  check_integer("max_tokens", sampling.max_tokens, 1);
  validate(sampling);
  // Ignoring these would give other output than the caller asked for.
  for (const auto& [field, is_set] :
       {std::pair{"logit_bias", !sampling.logit_bias.empty()},
        {"stop", !sampling.stop.empty()},
        {"stop_token_ids", !sampling.stop_token_ids.empty()},
        {"allowed_token_ids", !sampling.allowed_token_ids.empty()},
        {"bad_words", !sampling.bad_words.empty()},
        {"logprob_token_ids", !sampling.logprob_token_ids.empty()},
        {"ignore_eos", sampling.ignore_eos},
        {"skip_special_tokens", !sampling.skip_special_tokens},
        {"min_tokens", sampling.min_tokens > 0},
        {"logprobs", sampling.logprobs.has_value()},
        {"prompt_logprobs", sampling.prompt_logprobs.has_value()},
        {"logprobs_mode", sampling.logprobs_mode.has_value()},
        {"return_sampling_mask", sampling.return_sampling_mask},
        {"prompt_logprob_start", sampling.prompt_logprob_start != 0},
        {"prompt_logprob_token_ids", !sampling.prompt_logprob_token_ids.empty()},
        {"repetition_detection", sampling.repetition.max_pattern_size > 0}}) {
    if (is_set) refuse(field, "left at its default for speech", "set");
  }
  check_integer("n", request.beam_width, 1, kSpeechBeamWidth);
  if (request.beam_width > 1) validate_beam_scores(sampling, request.length_penalty);
}

void validate_contents(const Input& input, const std::string& field) {
  if (const auto* text = std::get_if<TextInput>(&input)) check_utf8(field, text->text);
  if (const auto* conversation = std::get_if<Conversation>(&input)) validate_conversation(*conversation);
}

void validate_contents(const GenerateRequest& request) {
  for (const Input& input : request.inputs) validate_contents(input, "prompt");
  for (const std::string& stop : request.sampling.stop) check_utf8("stop", stop);
  for (const std::string& word : request.sampling.bad_words) check_utf8("bad_words", word);
  validate_format(request.format);
  validate_cache_salt(request.cache_salt);
}

void validate_contents(const PoolingRequest& request) {
  for (const auto* list : {&request.inputs, &request.queries}) {
    for (const PoolingInput& input : *list) validate_contents(input.input, input.field);
  }
  check_json_object("template_kwargs", request.template_kwargs);
  validate_cache_salt(request.cache_salt);
}

void validate_contents(const TranscriptionRequest& request) { check_utf8("language", request.language); }

}  // namespace sluice::llm
