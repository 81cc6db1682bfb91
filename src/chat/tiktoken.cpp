#include "chat/tiktoken.h"

#include <algorithm>
#include <array>
#include <boost/archive/iterators/binary_from_base64.hpp>
#include <boost/archive/iterators/transform_width.hpp>
#include <boost/json/serialize.hpp>
#include <charconv>
#include <sstream>
#include <unordered_map>

#include "text/utf8.h"

namespace sluice::chat {
namespace {

constexpr int64_t kMaxAddedTokens = 100'000;

constexpr std::string_view kQwenWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kKimiWords =
    R"(\p{Han}+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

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

// The pattern is in the publisher's Python code. A guess would give wrong tokens with no error.
std::string_view pattern_of(const json::value& tokenizer_config, std::string_view model_type) {
  if (const auto own = string_member(tokenizer_config, "pretokenize_regex"); !own.empty()) return own;
  if (model_type.starts_with("qwen4")) return kQwenWords;
  // Moonlight is Moonshot's too, and has DeepSeek's type.
  if (model_type.starts_with("kimi") || model_type == "deepseek_v3") return kKimiWords;
  throw std::runtime_error("the pattern that splits words is not known for the model_type \"" +
                           std::string(model_type) +
                           "\"; give it as pretokenize_regex in tokenizer_config.json, or use --tokenizer");
}

std::vector<std::string> read_ranks(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::vector<std::string> tokens;
  for (std::string token, rank; words >> token;) {
    const std::string expected = std::to_string(tokens.size());
    if (!(words >> rank) || rank != expected) throw std::runtime_error("it lacks the rank " + expected);
    tokens.push_back(token_from_base64(token));
  }
  if (tokens.empty()) throw std::runtime_error("it has no tokens");
  return tokens;
}

// The ids from `first` on. Those that the config passes over are reserved.
std::vector<TiktokenVocabulary::Added> read_added_tokens(const json::value& tokenizer_config, int64_t first) {
  const json::object* listed = object_member(tokenizer_config, "added_tokens_decoder");
  if (listed == nullptr) throw std::runtime_error("tokenizer_config.json has no added_tokens_decoder");
  std::vector<TiktokenVocabulary::Added> added;
  for (const auto& [key, entry] : *listed) {
    int64_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    const std::string_view text = string_member(entry, "content");
    if (id < first || id - first >= kMaxAddedTokens || text.empty()) {
      throw std::runtime_error("the added token " + std::string(key) +
                               " has no content, or an id that does not follow the ranks");
    }
    for (int64_t next = first + std::ssize(added); next <= id; ++next)
      added.push_back({next, "<|reserved_token_" + std::to_string(next) + "|>"});
    const json::value* special = member(entry, "special");
    added[id - first] = {id, std::string(text), special != nullptr && *special == true};
  }
  return added;
}

}  // namespace

std::string token_from_base64(std::string_view text) {
  using Bytes =
      boost::archive::iterators::transform_width<boost::archive::iterators::binary_from_base64<const char*>,
                                                 8, 6>;
  const size_t digits = std::min(text.find('='), text.size());
  if (digits < 2 || text.size() % 4 != 0) throw std::runtime_error("a token's bytes are not base64");
  try {
    const char* const begin = text.data();
    std::string bytes{Bytes(begin), Bytes(begin + text.size())};
    bytes.resize(digits * 3 / 4);
    return bytes;
  } catch (const boost::archive::iterators::dataflow_exception&) {
    throw std::runtime_error("a token's bytes are not base64");
  }
}

json::object to_tokenizer(const TiktokenVocabulary& vocabulary) {
  json::object ids;
  for (int64_t rank = 0; rank < std::ssize(vocabulary.tokens); ++rank)
    ids[printable(vocabulary.tokens[rank])] = vocabulary.first_id + rank;
  json::array added;
  for (const TiktokenVocabulary::Added& token : vocabulary.added) {
    ids.emplace(token.text, token.id);
    added.emplace_back(json::object{{"id", token.id},
                                    {"content", token.text},
                                    {"special", token.special},
                                    {"normalized", false},
                                    {"single_word", false},
                                    {"lstrip", false},
                                    {"rstrip", false}});
  }
  json::object model{{"type", "BPE"}, {"ignore_merges", true}};
  model["merges"] = merges_of(vocabulary.tokens);
  if (ids.size() < vocabulary.tokens.size() + added.size())
    throw std::runtime_error("an added token has the text of another token");
  model["vocab"] = std::move(ids);

  const json::object bytes{
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const json::object words{{"type", "Split"},
                           {"pattern", json::object{{"Regex", vocabulary.pattern}}},
                           {"behavior", "Isolated"},
                           {"invert", false}};
  json::object tokenizer{
      {"version", "1.0"},
      {"added_tokens", std::move(added)},
      {"pre_tokenizer", json::object{{"type", "Sequence"}, {"pretokenizers", json::array{words, bytes}}}},
      {"decoder", bytes}};
  tokenizer["model"] = std::move(model);
  return tokenizer;
}

std::string tiktoken_to_tokenizer_json(std::string_view ranks, const json::value& tokenizer_config,
                                       std::string_view model_type) {
  TiktokenVocabulary vocabulary{.pattern = pattern_of(tokenizer_config, model_type),
                                .tokens = read_ranks(ranks)};
  vocabulary.added = read_added_tokens(tokenizer_config, std::ssize(vocabulary.tokens));
  return json::serialize(to_tokenizer(vocabulary));
}

}  // namespace sluice::chat
