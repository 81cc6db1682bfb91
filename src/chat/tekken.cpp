#include "chat/tekken.h"

#include <algorithm>
#include <array>
#include <boost/archive/iterators/binary_from_base64.hpp>
#include <boost/archive/iterators/transform_width.hpp>
#include <boost/json/serialize.hpp>
#include <charconv>
#include <unordered_map>

#include "text/utf8.h"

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

std::string from_base64(std::string_view text) {
  using Bytes =
      boost::archive::iterators::transform_width<boost::archive::iterators::binary_from_base64<const char*>,
                                                 8, 6>;
  const size_t digits = std::min(text.find('='), text.size());
  if (digits < 2 || text.size() % 4 != 0) throw std::runtime_error("a token's token_bytes are not base64");
  try {
    const char* const begin = text.data();
    std::string bytes{Bytes(begin), Bytes(begin + text.size())};
    bytes.resize(digits * 3 / 4);
    return bytes;
  } catch (const boost::archive::iterators::dataflow_exception&) {
    throw std::runtime_error("a token's token_bytes are not base64");
  }
}

// A byte-level vocabulary writes each byte as a printable character.
std::string printable(std::string_view bytes) {
  static const std::array<std::string, 256> letters = [] {
    std::array<std::string, 256> all;
    uint32_t next_stand_in = 256;
    for (uint32_t byte = 0; byte < all.size(); ++byte) {
      const bool is_printable = (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD);
      text::append_code_point(is_printable ? byte : next_stand_in++, all[byte]);
    }
    return all;
  }();
  std::string text;
  for (const char byte : bytes) text += letters[static_cast<unsigned char>(byte)];
  return text;
}

// tiktoken joins the pair whose result has the lowest rank, so every split of a token is a merge.
json::array merges_of(const std::vector<std::string>& tokens) {
  std::unordered_map<std::string_view, size_t> ranks;
  for (const std::string& token : tokens) ranks.emplace(token, ranks.size());
  if (ranks.size() < tokens.size()) throw std::runtime_error("its vocab has a token twice");
  json::array merges;
  for (const std::string_view token : tokens) {
    std::vector<std::pair<size_t, size_t>> splits;
    for (size_t cut = 1; cut < token.size(); ++cut) {
      const auto left = ranks.find(token.substr(0, cut));
      const auto right = left == ranks.end() ? left : ranks.find(token.substr(cut));
      if (right != ranks.end()) splits.emplace_back(left->second, right->second);
    }
    std::ranges::sort(splits);
    for (const auto& [left, right] : splits)
      merges.emplace_back(printable(tokens[left]) + " " + printable(tokens[right]));
  }
  return merges;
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
  json::object vocabulary;
  json::array added;
  for (const std::string& token : specials) {
    vocabulary[token] = added.size();
    added.emplace_back(json::object{{"id", added.size()},
                                    {"content", token},
                                    {"special", true},
                                    {"normalized", false},
                                    {"single_word", false},
                                    {"lstrip", false},
                                    {"rstrip", false}});
  }
  std::vector<std::string> tokens;
  for (int64_t rank = 0; rank < count; ++rank) {
    tokens.push_back(from_base64(string_member((*listed)[rank], "token_bytes")));
    vocabulary[printable(tokens.back())] = special_count + rank;
  }

  const json::object bytes{
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const json::object words{{"type", "Split"},
                           {"pattern", json::object{{"Regex", pattern}}},
                           {"behavior", "Isolated"},
                           {"invert", false}};
  json::object model{{"type", "BPE"}, {"ignore_merges", true}};
  model["vocab"] = std::move(vocabulary);
  model["merges"] = merges_of(tokens);
  json::object tokenizer{
      {"version", "1.0"},
      {"added_tokens", std::move(added)},
      {"pre_tokenizer", json::object{{"type", "Sequence"}, {"pretokenizers", json::array{words, bytes}}}},
      {"post_processor", adds_bos(std::ranges::find(specials, "<s>") - specials.begin())},
      {"decoder", bytes}};
  tokenizer["model"] = std::move(model);
  return json::serialize(tokenizer);
}

}  // namespace sluice::chat
