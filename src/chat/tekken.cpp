#include "chat/tekken.h"

#include <algorithm>
#include <boost/json/serialize.hpp>
#include <charconv>

#include "chat/tiktoken.h"

namespace sluice::chat {
namespace {

// The special tokens of the files that do not list their own.
constexpr std::string_view kFirstSpecials[] = {"<unk>",
                                               "<s>",
                                               "</s>",
                                               "[INST]",
                                               "[/INST]",
                                               "[AVAILABLE_TOOLS]",
                                               "[/AVAILABLE_TOOLS]",
                                               "[TOOL_RESULTS]",
                                               "[/TOOL_RESULTS]",
                                               "[TOOL_CALLS]",
                                               "[IMG]",
                                               "<pad>",
                                               "[IMG_BREAK]",
                                               "[IMG_END]",
                                               "[PREFIX]",
                                               "[MIDDLE]",
                                               "[SUFFIX]",
                                               "[SYSTEM_PROMPT]",
                                               "[/SYSTEM_PROMPT]",
                                               "[TOOL_CONTENT]"};
constexpr int64_t kMaxSpecials = 100'000;

const json::value& config_of(const json::value& tekken) {
  if (object_member(tekken, "config") == nullptr) throw std::runtime_error("it has no \"config\"");
  return tekken.at("config");
}

std::vector<std::string> special_tokens(const json::value& tekken, size_t count) {
  std::vector<std::string> tokens;
  if (const json::array* listed = array_member(tekken, "special_tokens")) {
    for (const json::value& entry : *listed) tokens.emplace_back(string_member(entry, "token_str"));
  } else {
    tokens.assign(std::begin(kFirstSpecials), std::end(kFirstSpecials));
  }
  if (tokens.size() > count || std::ranges::count(tokens, "") > 0 || std::ranges::count(tokens, "<s>") != 1)
    throw std::runtime_error("its special_tokens are too many, have no text, or lack <s>");
  while (tokens.size() < count) tokens.push_back("<SPECIAL_" + std::to_string(tokens.size()) + ">");
  return tokens;
}

json::value adds_bos(size_t bos) {
  const auto piece = [](const char* kind, const char* id) {
    return json::object{{kind, json::object{{"id", id}, {"type_id", 0}}}};
  };
  const json::object token{{"id", "<s>"}, {"ids", json::array(1, bos)}, {"tokens", json::array(1, "<s>")}};
  const json::object start = piece("SpecialToken", "<s>");
  return json::object{{"type", "TemplateProcessing"},
                      {"single", json::array{start, piece("Sequence", "A")}},
                      {"pair", json::array{start, piece("Sequence", "A"), start, piece("Sequence", "B")}},
                      {"special_tokens", json::object{{"<s>", token}}}};
}

}  // namespace

int tekken_version(const json::value& tekken) {
  const std::string_view name = string_member(config_of(tekken), "version");
  int version = 0;
  if (name.starts_with('v')) std::from_chars(name.data() + 1, name.data() + name.size(), version);
  if (version < 3) throw std::runtime_error("its version is \"" + std::string(name) + "\", not v3 or later");
  return version;
}

std::string tekken_to_tokenizer_json(const json::value& tekken) {
  const json::value& config = config_of(tekken);
  const json::array* listed = array_member(tekken, "vocab");
  const std::string_view pattern = string_member(config, "pattern");
  const int64_t special_count = count_member(config, "default_num_special_tokens").value_or(0);
  const int64_t count = count_member(config, "default_vocab_size").value_or(0) - special_count;
  if (pattern.empty() || listed == nullptr || count <= 0 || count > std::ssize(*listed) ||
      special_count > kMaxSpecials)
    throw std::runtime_error("it lacks a pattern, or its vocab does not fit its default_vocab_size");

  const std::vector<std::string> specials = special_tokens(tekken, special_count);
  TiktokenVocabulary vocabulary{.pattern = pattern, .first_id = special_count};
  for (const std::string& token : specials) vocabulary.added.push_back({std::ssize(vocabulary.added), token});
  for (int64_t rank = 0; rank < count; ++rank)
    vocabulary.tokens.push_back(token_from_base64(string_member((*listed)[rank], "token_bytes")));
  json::object tokenizer = to_tokenizer(vocabulary);
  tokenizer["post_processor"] = adds_bos(std::ranges::find(specials, "<s>") - specials.begin());
  return json::serialize(tokenizer);
}

}  // namespace sluice::chat
