// Cohere's POST /v2/embed.
#include <fmt/format.h>

#include <set>

#include "api/parameters.h"
#include "api/pooling.h"
#include "api/vector_encoding.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

// The model's own prompt for the `input_type`. Cohere's clients must give one, so its four are always
// accepted.
std::string read_prefix(const Field& field, const PoolingContext& context) {
  if (!field) return {};
  const std::string type(field.text());
  const std::map<std::string, std::string> prompts =
      context.prompts != nullptr ? *context.prompts : std::map<std::string, std::string>();
  std::vector<std::string> names = {type};
  if (type == "search_query") names.emplace_back("query");
  if (type == "search_document") names.insert(names.end(), {"document", "passage"});
  for (const std::string& name : names) {
    if (const auto found = prompts.find(name); found != prompts.end()) return found->second;
  }
  std::set<std::string> known = {"search_query", "search_document", "classification", "clustering"};
  for (const auto& [name, prompt] : prompts) known.insert(name);
  if (!known.contains(type)) field.refuse(fmt::format("one of {}", fmt::join(known, ", ")));
  return {};
}

std::vector<PoolingInput> read_texts(const Field& body, const std::string& prefix) {
  refuse_unsupported(body, {"images"});
  if (body["texts"] && body["inputs"]) body["inputs"].refuse("left out with texts");
  const Field list = body["inputs"].or_else(body["texts"]).required();
  std::vector<PoolingInput> inputs;
  for (const Field& item : list.items(limits::kPooledInputs)) {
    std::string text(body["inputs"] ? "" : item.required().text());
    for (const Field& part : body["inputs"] ? item["content"].required().items() : std::vector<Field>()) {
      part["type"].required().one_of({"text"});
      append_line(text, part["text"].text());
    }
    inputs.push_back({TextInput{prefix + text}, item.path()});
  }
  if (inputs.empty()) list.refuse("an array of at least one item");
  return inputs;
}

std::string encoded(std::span<const float> values, std::string_view type) {
  if (type == "float") return fmt::format("[{}]", fmt::join(values, ","));
  if (type == "base64") return '"' + to_base64(vector_bytes(values, "float32", false)) + '"';
  // A bit for each sign, the first one highest.
  std::vector<int> bytes((values.size() + 7) / 8, type == "binary" ? -128 : 0);
  for (size_t at = 0; at < values.size(); ++at) bytes[at / 8] += values[at] >= 0 ? 128 >> at % 8 : 0;
  return fmt::format("[{}]", fmt::join(bytes, ","));
}

}  // namespace

PoolingCall read_cohere_embed(const Field& body, const PoolingContext& context) {
  const std::string_view truncate = body["truncate"].one_of({"NONE", "START", "END"});
  const std::optional<int> max_tokens = body["max_tokens"].integer(1);
  PoolingCall call{{.inputs = read_texts(body, read_prefix(body["input_type"], context)),
                    .truncation = {truncate == "NONE" ? 0 : max_tokens.value_or(-1), truncate != "START"},
                    .dimensions = body["output_dimension"].integer(1),
                    .cache_salt = read_cache_salt(body),
                    .priority = body["priority"].integer().value_or(0)}};
  if (truncate == "NONE") call.max_input_tokens = max_tokens;
  std::set<std::string> types;
  for (const Field& type : body["embedding_types"].items())
    types.emplace(type.required().one_of({"float", "binary", "ubinary", "base64"}));
  if (types.empty()) types.emplace("float");

  json::object members{{"id", "embd-" + reply_id(body, context.request)},
                       {"response_type", "embeddings_by_type"}};
  if (const Field texts = body["texts"]) members["texts"] = texts.value();
  call.write = [members, types](const PoolingOutput& pooled) {
    std::string text = to_json(members);
    text.pop_back();
    text += fmt::format(
        R"(,"meta":{{"api_version":{{"version":"2"}},"billed_units":{{"input_tokens":{},"image_tokens":0}}}},"embeddings":{{)",
        pooled.prompt_tokens);
    for (const std::string& type : types) {
      text += fmt::format(R"("{}":[)", type);
      for (const std::vector<float>& values : pooled.values) text.append(encoded(values, type)).append(",");
      text.back() = ']';
      text += ',';
    }
    text.back() = '}';
    return text + '}';
  };
  return call;
}

}  // namespace sluice::api
