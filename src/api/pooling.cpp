#include "api/pooling.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <boost/beast/core/detail/base64.hpp>
#include <numeric>

#include "api/chat_completions.h"
#include "api/parameters.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

std::vector<Field> one_or_many(const Field& field) {
  if (!field.required().is_array()) return {field};
  std::vector<Field> items = field.items(limits::kPooledInputs);
  if (items.empty()) field.refuse("an array of at least one item");
  return items;
}

std::vector<PoolingInput> read_inputs(const Field& body) {
  if (body["messages"] && !body["input"]) {
    Conversation conversation = read_chat_conversation(body);
    conversation.add_generation_prompt = body["add_generation_prompt"].boolean().value_or(false);
    return {{std::move(conversation), "messages"}};
  }
  const Field input = body["input"];
  const bool is_one_list =
      input.is_array() && !input.value().get_array().empty() && input.value().at(0).is_number();
  const bool add_special_tokens = body["add_special_tokens"].boolean().value_or(true);
  std::vector<PoolingInput> inputs;
  for (const Field& item : is_one_list ? std::vector{input} : one_or_many(input)) {
    if (!item.is_string() && !item.is_array()) item.refuse("a string or an array of token ids");
    inputs.push_back(
        {item.is_string() ? Input(TextInput{std::string(item.text()), add_special_tokens}) : item.token_ids(),
         item.path()});
  }
  return inputs;
}

// Cohere's clients may send a document as an object.
std::vector<PoolingInput> read_texts(const Field& field, const Field& limit) {
  std::vector<PoolingInput> texts;
  for (const Field& item : one_or_many(field)) {
    const Field text = item.is_object() ? item["text"] : item;
    texts.push_back(
        {TextInput{std::string(text.required().text())}, item.path(), limit.integer(0).value_or(0)});
  }
  return texts;
}

PoolingRequest read_settings(const Field& body, PoolingTask task) {
  refuse_unsupported(body, {"chat_template", "instruction"});
  const std::optional<bool> normalize = body["normalize"].boolean();
  body["padding"].one_of({"do_not_pad"});
  return {.task = task,
          .truncation = {body["truncate_prompt_tokens"].integer(-1).value_or(0),
                         body["truncation_side"].one_of({"left", "right"}) != "left"},
          .use_activation = body["use_activation"] ? body["use_activation"].boolean() : normalize,
          .dimensions = body["dimensions"].integer(1),
          .cache_salt = read_cache_salt(body),
          .priority = body["priority"].integer().value_or(0)};
}

PoolingRequest read_pairs(const Field& body, const Field& queries, const Field& documents) {
  PoolingRequest pooling = read_settings(body, PoolingTask::kScore);
  pooling.queries = read_texts(queries, body["max_tokens_per_query"]);
  pooling.inputs = read_texts(documents, body["max_tokens_per_doc"]);
  if (pooling.queries.size() != 1 && pooling.queries.size() != pooling.inputs.size())
    queries.refuse(
        fmt::format("one text, or as many as {}, which has {}", documents.path(), pooling.inputs.size()));
  return pooling;
}

// The members that every reply begins with.
json::object head(std::string_view kind, const Context& context) {
  return {{"id", fmt::format("{}-{}", kind, context.request_id.empty() ? random_id() : context.request_id)},
          {"object", "list"},
          {"created", unix_seconds()},
          {"model", context.model}};
}

// `items` is the serialized contents of a JSON array. There are too many numbers to build a json::value.
std::string reply(json::object members, const PoolingOutput& pooled, std::string_view key,
                  std::string_view items) {
  members["usage"] = {{"prompt_tokens", pooled.prompt_tokens},
                      {"total_tokens", pooled.prompt_tokens},
                      {"completion_tokens", 0}};
  std::string text = to_json(std::move(members));
  text.pop_back();
  return text.append(",\"").append(key).append("\":[").append(items).append("]}");
}

// `item(index)` gives the members of each item, other than its index.
template <typename Item>
std::string list_reply(const json::object& members, const PoolingOutput& pooled, const Item& item) {
  std::string items;
  for (size_t index = 0; index < pooled.values.size(); ++index)
    fmt::format_to(std::back_inserter(items), R"({}{{"index":{},{}}})", index == 0 ? "" : ",", index,
                   item(index));
  return reply(members, pooled, "data", items);
}

std::string float_array(std::span<const float> values) { return fmt::format("[{}]", fmt::join(values, ",")); }

struct VectorForm {
  bool base64 = false;
  bool big_endian = false;
  bool by_token = false;

  std::string write(std::vector<float> values, size_t width) const {
    if (base64) return '"' + encoded(std::as_writable_bytes(std::span(values))) + '"';
    if (!by_token) return float_array(values);
    std::vector<std::string> rows;
    for (size_t at = 0; at < values.size(); at += width)
      rows.push_back(float_array(std::span(values).subspan(at, width)));
    return fmt::format("[{}]", fmt::join(rows, ","));
  }

  std::string encoded(std::span<std::byte> bytes) const {
    namespace codec = boost::beast::detail::base64;
    static_assert(std::endian::native == std::endian::little);
    for (size_t at = 0; big_endian && at < bytes.size(); at += sizeof(float))
      std::ranges::reverse(bytes.subspan(at, sizeof(float)));
    std::string text(codec::encoded_size(bytes.size()), '\0');
    text.resize(codec::encode(text.data(), bytes.data(), bytes.size()));
    return text;
  }
};

PoolingCall read_vectors(const Field& body, PoolingTask task, json::object members,
                         std::string_view item_start) {
  PoolingRequest pooling = read_settings(body, task);
  pooling.inputs = read_inputs(body);
  body["embed_dtype"].one_of({"float32"});
  const VectorForm form{body["encoding_format"].one_of({"float", "base64"}) == "base64",
                        body["endianness"].one_of({"native", "little", "big"}) == "big",
                        task == PoolingTask::kTokenEmbed || task == PoolingTask::kTokenClassify};
  return {std::move(pooling), [members = std::move(members), form, item_start](const PoolingOutput& pooled) {
            return list_reply(members, pooled, [&](size_t index) {
              return std::string(item_start) + form.write(pooled.values[index], pooled.width);
            });
          }};
}

}  // namespace

PoolingCall read_embeddings(const Field& body, const PoolingContext& context) {
  return read_vectors(body, PoolingTask::kEmbed, head("embd", context.request),
                      R"("object":"embedding","embedding":)");
}

PoolingCall read_pooling(const Field& body, const PoolingContext& context) {
  const std::string_view name =
      context.default_task == PoolingTask::kEmbed
          ? body["task"].one_of({"embed", "token_embed"})
          : body["task"].one_of(
                {context.default_task == PoolingTask::kClassify ? "classify" : "token_classify"});
  return read_vectors(body, name == "token_embed" ? PoolingTask::kTokenEmbed : context.default_task,
                      head("pool", context.request), R"("object":"pooling","data":)");
}

PoolingCall read_classify(const Field& body, const PoolingContext& context) {
  PoolingRequest pooling = read_settings(body, PoolingTask::kClassify);
  pooling.inputs = read_inputs(body);
  return {std::move(pooling), [members = head("classify", context.request),
                               labels = context.labels](const PoolingOutput& pooled) {
            return list_reply(members, pooled, [&](size_t index) {
              const std::vector<float>& values = pooled.values[index];
              const std::string& label = labels.at(std::ranges::max_element(values) - values.begin());
              return fmt::format(R"("label":{},"probs":{},"num_classes":{})", to_json(json::string(label)),
                                 float_array(values), values.size());
            });
          }};
}

PoolingCall read_score(const Field& body, const PoolingContext& context) {
  const Field queries = body["text_1"].or_else(body["data_1"]).or_else(body["queries"]);
  const Field documents =
      body["text_2"].or_else(body["data_2"]).or_else(body["items"]).or_else(body["documents"]);
  return {read_pairs(body, queries, documents),
          [members = head("score", context.request)](const PoolingOutput& pooled) {
            return list_reply(members, pooled, [&](size_t index) {
              return fmt::format(R"("object":"score","score":{})", pooled.values[index].front());
            });
          }};
}

PoolingCall read_rerank(const Field& body, const PoolingContext& context) {
  if (body["query"].is_array()) body["query"].refuse("a string");
  PoolingRequest pooling = read_pairs(body, body["query"], body["documents"]);
  std::vector<std::string> documents(pooling.inputs.size());  // as members of their results
  const bool returns_documents = body["return_documents"].boolean().value_or(true);
  for (size_t index = 0; returns_documents && index < documents.size(); ++index) {
    const std::string& text = std::get<TextInput>(pooling.inputs[index].input).text;
    documents[index] = fmt::format(R"("document":{{"text":{}}},)", to_json(json::string(text)));
  }
  const size_t top_n = body["top_n"].integer(0).value_or(0);
  return {std::move(pooling), [members = head("rerank", context.request), documents = std::move(documents),
                               top_n](const PoolingOutput& pooled) {
            std::vector<size_t> order(documents.size());
            std::iota(order.begin(), order.end(), 0);
            std::ranges::sort(order, {},
                              [&](size_t index) { return std::pair(-pooled.values[index].front(), index); });
            if (top_n > 0 && top_n < order.size()) order.resize(top_n);
            std::string items;
            for (const size_t index : order) {
              items += fmt::format(R"({}{{"index":{},{}"relevance_score":{}}})", items.empty() ? "" : ",",
                                   index, documents[index], pooled.values[index].front());
            }
            return reply(members, pooled, "results", items);
          }};
}

}  // namespace sluice::api
