#include "api/pooling.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "api/chat_completions.h"
#include "api/parameters.h"
#include "api/vector_encoding.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

std::vector<Field> one_or_many(const Field& field) {
  if (!field.required().is_array()) return {field};
  std::vector<Field> items = field.items(limits::kPooledInputs);
  if (items.empty()) field.refuse("an array of at least one item");
  return items;
}

// `messages` is one conversation, or a list of them.
std::vector<PoolingInput> read_chats(const Field& body, const Field& messages, const Context& context) {
  const bool is_batch =
      messages.is_array() && !messages.value().get_array().empty() && messages.value().at(0).is_array();
  std::vector<PoolingInput> inputs;
  for (const Field& chat :
       is_batch ? conversations_of(body, messages, limits::kPooledInputs) : std::vector{messages}) {
    Conversation conversation = read_conversation(body, chat, false, context.chat_template);
    conversation.add_generation_prompt = body["add_generation_prompt"].boolean().value_or(false);
    inputs.push_back({std::move(conversation), chat.path()});
  }
  return inputs;
}

bool holds_messages(const json::value& value) {
  const json::array* items = value.if_array();
  if (items == nullptr || items->empty()) return false;
  return items->front().is_object() ? items->front().get_object().contains("role")
                                    : holds_messages(items->front());
}

std::vector<PoolingInput> read_inputs(const Field& body, const Context& context) {
  const Field input = body["input"];
  if (holds_messages(input.value()) || (body["messages"] && !input))
    return read_chats(body, input.or_else(body["messages"]), context);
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
  if (!body["messages"]) refuse_unsupported(body, {"chat_template"});
  const std::optional<bool> normalize = body["normalize"].boolean();
  return {.task = task,
          .truncation = {body["truncate_prompt_tokens"].integer(-1).value_or(0),
                         body["truncation_side"].one_of({"left", "right"}) != "left"},
          .use_activation = body["use_activation"] ? body["use_activation"].boolean() : normalize,
          .dimensions = body["dimensions"].integer(1),
          .cache_salt = read_cache_salt(body),
          .priority = body["priority"].integer().value_or(0),
          .pads = body["padding"].one_of({"do_not_pad", "max_length"}) == "max_length"};
}

PoolingRequest read_pairs(const Field& body, const Field& queries, const Field& documents,
                          const Context& context) {
  PoolingRequest pooling = read_settings(body, PoolingTask::kScore);
  pooling.template_kwargs = body["chat_template_kwargs"].object_text();
  // Left unread, and so logged as ignored, if the template has no place for it.
  if (context.chat_template.find("instruction") != std::string_view::npos && body["instruction"])
    pooling.template_kwargs =
        template_kwargs_with(body, "instruction", json::string(body["instruction"].text()));
  pooling.queries = read_texts(queries, body["max_tokens_per_query"]);
  pooling.inputs = read_texts(documents, body["max_tokens_per_doc"]);
  if (pooling.queries.size() != 1 && pooling.queries.size() != pooling.inputs.size())
    queries.refuse(
        fmt::format("one text, or as many as {}, which has {}", documents.path(), pooling.inputs.size()));
  return pooling;
}

// The members that every reply begins with.
json::object head(std::string_view kind, const Field& body, const Context& context) {
  return {{"id", fmt::format("{}-{}", kind, reply_id(body, context))},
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
  std::string encoding;
  std::string dtype;
  std::string endianness;
  bool by_token = false;

  std::string bytes(std::span<const float> values) const {
    return vector_bytes(values, dtype, endianness == "big");
  }

  std::string write(std::span<const float> values, size_t width) const {
    if (encoding == "base64") return '"' + to_base64(bytes(values)) + '"';
    if (!by_token) return float_array(values);
    std::vector<std::string> rows;
    for (size_t at = 0; at < values.size(); at += width)
      rows.push_back(float_array(values.subspan(at, width)));
    return fmt::format("[{}]", fmt::join(rows, ","));
  }

  // Says where each vector is in a body of bytes.
  std::string metadata(json::object members, const PoolingOutput& pooled) const {
    const size_t size = bytes(std::array{0.0F}).size();
    size_t end = 0;
    json::array items;
    for (const std::vector<float>& values : pooled.values) {
      json::array shape;
      if (by_token) shape.emplace_back(values.size() / pooled.width);
      shape.emplace_back(pooled.width);
      const size_t start = std::exchange(end, end + values.size() * size);
      items.push_back({{"index", items.size()},
                       {"embed_dtype", dtype},
                       {"endianness", endianness},
                       {"start", start},
                       {"end", end},
                       {"shape", std::move(shape)}});
    }
    members["data"] = std::move(items);
    members["usage"] = {{"prompt_tokens", pooled.prompt_tokens}, {"total_tokens", pooled.prompt_tokens}};
    return to_json(std::move(members));
  }
};

std::string one_of_or_first(const Field& field, std::initializer_list<std::string_view> choices) {
  return std::string(field ? field.one_of(choices) : *choices.begin());
}

// Any size from the context up gives one chunk, and clients send the largest 64-bit number for that.
int64_t read_late_chunk_size(const Field& params) {
  if (!params) return 0;
  params["strategy"].one_of({"fixed_tokens"});
  const Field size = params["chunk_size"].required();
  const json::value number = size.numeric();
  return number.is_int64() && number.get_int64() > 0 ? number.get_int64() : *size.integer(1);
}

std::string late_chunking_member(const std::vector<LateChunk>& chunks, int64_t size) {
  const auto range = [](std::pair<int, int> ends) {
    return json::value(json::array{ends.first, ends.second});
  };
  json::array listed;
  for (const LateChunk& chunk : chunks) {
    listed.push_back(json::object{{"token_range", range(chunk.token_range)},
                                  {"char_range", chunk.char_range ? range(*chunk.char_range) : nullptr}});
  }
  return R"(,"late_chunking":)" + to_json(json::object{{"strategy", "fixed_tokens"},
                                                       {"chunk_size", size},
                                                       {"input_tokens", chunks.back().token_range.second},
                                                       {"chunks", std::move(listed)}});
}

PoolingCall read_vectors(const Field& body, const PoolingContext& context, PoolingTask task,
                         const json::object& members, std::string_view item_start) {
  const int64_t chunk_size = read_late_chunk_size(body["late_chunking_params"]);
  if (chunk_size > 0 && task == PoolingTask::kEmbed) task = PoolingTask::kTokenEmbed;
  PoolingCall call{read_settings(body, task)};
  call.pooling.late_chunk_size = static_cast<int>(std::min<int64_t>(chunk_size, INT_MAX));
  call.pooling.inputs = read_inputs(body, context.request);
  const VectorForm form{
      one_of_or_first(body["encoding_format"], {"float", "base64", "bytes", "bytes_only"}),
      one_of_or_first(body["embed_dtype"], {"float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"}),
      one_of_or_first(body["endianness"], {"native", "little", "big"}),
      task == PoolingTask::kTokenEmbed || task == PoolingTask::kTokenClassify};
  call.is_binary = form.encoding.starts_with("bytes");
  if (call.is_binary && !context.allows_bytes) body["encoding_format"].refuse("float or base64 in a batch");
  if (call.is_binary && chunk_size > 0) body["encoding_format"].refuse("float or base64 for late chunking");
  if (form.encoding == "bytes")
    call.metadata = [members, form](const PoolingOutput& pooled) { return form.metadata(members, pooled); };
  call.write = [members, form, item_start, chunk_size,
                is_binary = call.is_binary](const PoolingOutput& pooled) {
    if (is_binary) {
      std::string bytes;
      for (const std::vector<float>& values : pooled.values) bytes += form.bytes(values);
      return bytes;
    }
    return list_reply(members, pooled, [&](size_t index) {
      return std::string(item_start) + form.write(pooled.values[index], pooled.width) +
             (chunk_size > 0 ? late_chunking_member(pooled.late_chunks[index], chunk_size) : "");
    });
  };
  return call;
}

}  // namespace

PoolingCall read_embeddings(const Field& body, const PoolingContext& context) {
  const bool by_token = context.default_task == PoolingTask::kTokenEmbed;
  return read_vectors(body, context, by_token ? PoolingTask::kTokenEmbed : PoolingTask::kEmbed,
                      head("embd", body, context.request), R"("object":"embedding","embedding":)");
}

PoolingCall read_pooling(const Field& body, const PoolingContext& context) {
  const std::string_view name =
      context.default_task == PoolingTask::kEmbed || context.default_task == PoolingTask::kTokenEmbed
          ? body["task"].one_of({"embed", "token_embed"})
          : body["task"].one_of(
                {context.default_task == PoolingTask::kClassify ? "classify" : "token_classify"});
  const PoolingTask task = name == "token_embed" ? PoolingTask::kTokenEmbed
                           : name == "embed"     ? PoolingTask::kEmbed
                                                 : context.default_task;
  return read_vectors(body, context, task, head("pool", body, context.request),
                      R"("object":"pooling","data":)");
}

PoolingCall read_classify(const Field& body, const PoolingContext& context) {
  PoolingRequest pooling = read_settings(body, PoolingTask::kClassify);
  pooling.inputs = read_inputs(body, context.request);
  return {std::move(pooling), [members = head("classify", body, context.request),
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
  return {read_pairs(body, queries, documents, context.request),
          [members = head("score", body, context.request)](const PoolingOutput& pooled) {
            return list_reply(members, pooled, [&](size_t index) {
              return fmt::format(R"("object":"score","score":{})", pooled.values[index].front());
            });
          }};
}

PoolingCall read_rerank(const Field& body, const PoolingContext& context) {
  if (body["query"].is_array()) body["query"].refuse("a string");
  PoolingRequest pooling = read_pairs(body, body["query"], body["documents"], context.request);
  std::vector<std::string> documents(pooling.inputs.size());  // as members of their results
  const bool returns_documents = body["return_documents"].boolean().value_or(true);
  for (size_t index = 0; returns_documents && index < documents.size(); ++index) {
    const std::string& text = std::get<TextInput>(pooling.inputs[index].input).text;
    documents[index] = fmt::format(R"("document":{{"text":{}}},)", to_json(json::string(text)));
  }
  const size_t top_n = body["top_n"].integer(0).value_or(0);
  return {std::move(pooling), [members = head("rerank", body, context.request),
                               documents = std::move(documents), top_n](const PoolingOutput& pooled) {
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
