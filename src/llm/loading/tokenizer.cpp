#include "llm/loading/tokenizer.h"

#include <fmt/core.h>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <cmath>

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "llm/loading/model_files.h"
#include "llm/validation/checks.h"
#include "llm/validation/requests.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

namespace json = boost::json;

constexpr const char* kPrefix = "generation_config.";

std::optional<double> read_number(const json::object& config, const char* key) {
  const json::value* value = config.if_contains(key);
  if (value == nullptr || value->is_null()) return std::nullopt;
  if (!value->is_number()) refuse(kPrefix + std::string(key), "a number", json::serialize(*value));
  return value->to_number<double>();
}

std::optional<int> read_integer(const json::object& config, const char* key, int min) {
  const std::optional<double> number = read_number(config, key);
  if (!number) return std::nullopt;
  if (*number != std::floor(*number) || *number < min || *number > INT_MAX)
    refuse(kPrefix + std::string(key), fmt::format("an integer of at least {}", min),
           fmt::format("{}", *number));
  return static_cast<int>(*number);
}

SamplingParams parse_generation_config(const std::string& text, const std::string& name) {
  json::error_code error;
  const json::value value = json::parse(text, error);
  if (error) throw std::runtime_error(fmt::format("{} is not valid JSON: {}", name, error.message()));
  if (value.is_null()) return {};
  if (!value.is_object()) throw std::runtime_error(name + " is not a JSON object");
  const json::object& config = value.get_object();
  SamplingParams defaults{.temperature = read_number(config, "temperature"),
                          .top_k = read_integer(config, "top_k", -1),
                          .top_p = read_number(config, "top_p"),
                          .min_p = read_number(config, "min_p"),
                          .presence_penalty = read_number(config, "presence_penalty"),
                          .frequency_penalty = read_number(config, "frequency_penalty"),
                          .repetition_penalty = read_number(config, "repetition_penalty"),
                          .max_tokens = read_integer(config, "max_new_tokens", 1)};
  validate(defaults, kPrefix);
  return defaults;
}

// `own` is the text of the model's generation_config.json, or empty.
SamplingParams read_generation_config(const std::string& source, const std::string& own) {
  if (source == "vllm" || (source == "auto" && own.empty())) return {};
  if (source == "auto") return parse_generation_config(own, "the model's generation_config.json");
  const std::filesystem::path file = std::filesystem::path(source) / "generation_config.json";
  const std::optional<std::string> text = checkpoint::read_text(file);
  if (!text) throw ConfigError(fmt::format("--generation-config: {} does not exist", file.string()));
  return parse_generation_config(*text, file.string());
}

SamplingParams with_overrides(SamplingParams defaults, const SamplingParams& overrides) {
  using P = SamplingParams;
  for (const auto field : {&P::temperature, &P::top_p, &P::min_p, &P::presence_penalty, &P::frequency_penalty,
                           &P::repetition_penalty}) {
    if (overrides.*field) defaults.*field = overrides.*field;
  }
  for (const auto field : {&P::top_k, &P::max_tokens}) {
    if (overrides.*field) defaults.*field = overrides.*field;
  }
  return defaults;
}

}  // namespace

chat::Options chat_options(const ChatConfig& config) {
  using Format = ChatConfig::ContentFormat;
  const Format format = config.chat_template_content_format;
  const StructuredOutputsConfig& structured = config.structured_outputs_config;
  std::vector<std::filesystem::path> dialect_files = {config.tool_parser_plugin,
                                                      config.reasoning_parser_plugin};
  std::erase(dialect_files, std::filesystem::path());
  return {
      .chat_template = config.chat_template.empty() ? "" : chat::read_template_argument(config.chat_template),
      .tool_call_parser = config.tool_call_parser,
      .reasoning_parser = config.reasoning_parser,
      .default_template_kwargs = config.default_chat_template_kwargs,
      .reasoning_start = config.reasoning_start_str,
      .reasoning_end = config.reasoning_end_str,
      .content_format = format == Format::kString   ? "string"
                        : format == Format::kOpenAi ? "openai"
                                                    : "auto",
      .escape_control_tokens = config.escape_control_tokens,
      .close_runaway_reasoning = config.close_runaway_reasoning,
      .constrain_tool_calls = config.constrain_tool_calls,
      .reasoning_effort_map = config.reasoning_effort_map,
      .disabled_thinking_effort = config.anthropic_disabled_thinking_effort,
      .tokenizer_mode = config.tokenizer_mode,
      .dialect_files = std::move(dialect_files),
      .disable_any_whitespace = structured.disable_any_whitespace,
      .disable_additional_properties = structured.disable_additional_properties,
      .enable_in_reasoning = structured.enable_in_reasoning,
      .trust_request_chat_template = config.trust_request_chat_template,
      .warn = [](const std::string& line) { log::warning(line); }};
}

LoadedTokenizer load_tokenizer(const ModelConfig& config, const chat::Options& options,
                               const std::filesystem::path& model, const std::filesystem::path& tokenizer) {
  TextFiles files = read_text_files(model, tokenizer, config);
  LoadedTokenizer loaded{.special_tokens = files.assets.special_tokens,
                         .sampling_defaults = with_overrides(
                             read_generation_config(config.generation_config, files.generation_config),
                             config.override_generation_config)};
  loaded.processor = std::make_unique<chat::Processor>(std::move(files.assets), options);
  return loaded;
}

}  // namespace sluice::llm
