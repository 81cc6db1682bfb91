#include "checkpoint/gguf_tokenizer.h"

#include <algorithm>
#include <boost/json.hpp>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <unordered_set>

#include "checkpoint/gguf.h"
#include "checkpoint/gguf_pre_tokenizers.h"

namespace sluice::checkpoint {
namespace {

namespace json = boost::json;

// Values of tokenizer.ggml.token_type.
constexpr int kNormal = 1;
constexpr int kUnknown = 2;
constexpr int kControl = 3;
constexpr int kUserDefined = 4;

class Vocabulary {
 public:
  explicit Vocabulary(const GgufFile& file) : file_(file), pieces_(file.at("tokenizer.ggml.tokens").texts()) {
    token_types_ = per_token("tokenizer.ggml.token_type", kNormal);
  }

  std::string_view piece(int32_t id) const { return pieces_[id]; }

  // `name` is "bos", "eos" and so on.
  std::optional<int32_t> special(const std::string& name) const {
    const double id = file_.number("tokenizer.ggml." + name + "_token_id", -1);
    if (id >= 0 && id < static_cast<double>(pieces_.size())) return static_cast<int32_t>(id);
    return std::nullopt;
  }

  // A file has room for few of the ids in generation_config.json, so the rest are recognised by their text.
  std::vector<int32_t> stop_tokens() const {
    const std::unordered_set<std::string_view> endings = {"<|eot_id|>", "<|eom_id|>",    "<|end_of_text|>",
                                                          "<|im_end|>", "<|endoftext|>", "<end_of_turn>",
                                                          "<eos>"};
    std::vector<int32_t> stops;
    for (const char* name : {"eos", "eot", "eom"}) {
      if (const auto id = special(name)) stops.push_back(*id);
    }
    for (int32_t id = 0; id < std::ssize(pieces_); ++id) {
      if (token_types_[id] == kControl && endings.contains(pieces_[id]) && std::ranges::count(stops, id) == 0)
        stops.push_back(id);
    }
    return stops;
  }

  std::string tokenizer_json() const {
    const std::string_view model = file_.at("tokenizer.ggml.model").text();
    json::object tokenizer;
    if (model == "gpt2") {
      tokenizer = byte_level();
    } else if (model == "llama" || model == "gemma4") {
      tokenizer = sentence_piece(model == "gemma4");
    } else {
      refuse("tokenizer.ggml.model", model);
    }
    tokenizer["version"] = "1.0";
    // Phi-3's tokenizer drops the white space after its other added tokens, which its files do not say.
    const bool is_phi3 = model == "llama" && file_.text("general.architecture", "") == "phi3";
    const std::unordered_set<std::string_view> keeps_space = {"<unk>", "<s>", "<|endoftext|>"};
    json::array added;
    json::object ids;
    ids.reserve(pieces_.size());
    for (size_t id = 0; id < pieces_.size(); ++id) {
      // The converter's padding stands for no text.
      if (pieces_[id].empty() || (token_types_[id] != kNormal && pieces_[id].starts_with("[PAD"))) continue;
      const bool is_special = token_types_[id] == kControl || token_types_[id] == kUnknown;
      if (!ids.emplace(pieces_[id], id).second || !(is_special || token_types_[id] == kUserDefined)) continue;
      added.push_back({{"id", id},
                       {"content", pieces_[id]},
                       {"special", is_special},
                       {"normalized", false},
                       {"single_word", false},
                       {"lstrip", false},
                       {"rstrip", is_phi3 && !keeps_space.contains(pieces_[id])}});
    }
    tokenizer["added_tokens"] = std::move(added);
    tokenizer["model"].as_object()["vocab"] = std::move(ids);
    return json::serialize(tokenizer);
  }

 private:
  [[noreturn]] void refuse(std::string_view key, std::string_view value) const {
    throw std::runtime_error(
        file_.name() + ": " + std::string(key) + " is " + json::serialize(json::string(value.substr(0, 60))) +
        ", which is not supported; give the original model's folder or hub id with --tokenizer");
  }

  std::vector<double> per_token(std::string_view key, double fallback) const {
    const GgufValue* value = file_.find(key);
    std::vector<double> values = value ? value->numbers() : std::vector<double>(pieces_.size(), fallback);
    if (values.size() == pieces_.size() &&
        std::ranges::none_of(values, [](double x) { return std::isnan(x); }))
      return values;
    throw std::runtime_error(file_.name() + ": " + std::string(key) +
                             " does not have a number for each token; convert the model again");
  }

  json::array stored_merges() const {
    json::array merges;
    for (const std::string_view merge : file_.at("tokenizer.ggml.merges").texts()) {
      const size_t space = merge.find(' ', 1);
      if (space == std::string_view::npos) refuse("a merge", merge);
      merges.emplace_back(json::array({merge.substr(0, space), merge.substr(space + 1)}));
    }
    return merges;
  }

  // SentencePiece merges the adjacent pair that forms the highest-scoring token, so every way to split a
  // token in two becomes a BPE merge.
  json::array merges_from_scores() const {
    const std::vector<double> scores = per_token("tokenizer.ggml.scores", 0);
    std::unordered_set<std::string_view> normal;
    for (size_t id = 0; id < pieces_.size(); ++id) {
      if (token_types_[id] == kNormal) normal.insert(pieces_[id]);
    }
    // Files made from a tokenizer.json score every token alike, and then the order of ids is the best guide.
    const bool is_scored = std::ranges::adjacent_find(scores, std::not_equal_to()) != scores.end();
    constexpr size_t kMaxPieceLength = 256;
    std::vector<std::tuple<double, ptrdiff_t, size_t>> splits;  // rank, the left part's length negated, id
    for (size_t id = 0; id < pieces_.size(); ++id) {
      const std::string_view piece = pieces_[id];
      if (token_types_[id] != kNormal || piece.size() > kMaxPieceLength) continue;
      for (ptrdiff_t left = 1; left < std::ssize(piece); ++left) {
        if (!normal.contains(piece.substr(0, left)) || !normal.contains(piece.substr(left))) continue;
        splits.emplace_back(is_scored ? -scores[id] : static_cast<double>(id), -left, id);
      }
    }
    std::ranges::sort(splits);
    json::array merges;
    for (const auto& [rank, left, id] : splits) {
      merges.emplace_back(json::array({pieces_[id].substr(0, -left), pieces_[id].substr(-left)}));
    }
    return merges;
  }

  // The post-processor that adds BOS and EOS.
  json::value post_processor(bool adds_bos) const {
    json::array single;
    json::object tokens;
    const auto add = [&](const std::string& name, bool fallback) {
      const auto id = special(name);
      if (!id || file_.number("tokenizer.ggml.add_" + name + "_token", fallback ? 1 : 0) == 0) return;
      single.push_back(json::object{{"SpecialToken", {{"id", name}, {"type_id", 0}}}});
      tokens[name] = {
          {"id", name}, {"ids", json::array(1, *id)}, {"tokens", json::array(1, json::value(piece(*id)))}};
    };
    add("bos", adds_bos);
    single.push_back(json::object{{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
    add("eos", false);
    if (tokens.empty()) return nullptr;
    return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", single}, {"special_tokens", tokens}};
  }

  json::object byte_level() const {
    const std::string_view name = file_.text("tokenizer.ggml.pre", "missing");
    const std::optional<PreTokenizer> pre_tokenizer = find_pre_tokenizer(name);
    if (!pre_tokenizer) refuse("tokenizer.ggml.pre", name);
    const json::object bytes{{"type", "ByteLevel"},
                             {"add_prefix_space", false},
                             {"trim_offsets", false},
                             {"use_regex", pre_tokenizer->patterns.empty()}};
    json::array steps;
    if (pre_tokenizer->splits_digits) steps.push_back({{"type", "Digits"}, {"individual_digits", true}});
    for (const std::string& pattern : pre_tokenizer->patterns) {
      steps.push_back({{"type", "Split"},
                       {"pattern", json::object{{"Regex", pattern}}},
                       {"behavior", "Isolated"},
                       {"invert", false}});
    }
    steps.push_back(bytes);
    json::object tokenizer{{"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", steps}}},
                           {"post_processor", post_processor(pre_tokenizer->adds_bos)},
                           {"decoder", bytes},
                           {"model", {{"type", "BPE"}, {"ignore_merges", pre_tokenizer->ignore_merges}}}};
    if (pre_tokenizer->normalizes_nfc) tokenizer["normalizer"] = json::object{{"type", "NFC"}};
    tokenizer["model"].as_object()["merges"] = stored_merges();
    return tokenizer;
  }

  json::object sentence_piece(bool is_gemma4) const {
    const auto replace = [](const char* from, const char* to) {
      return json::object{{"type", "Replace"}, {"pattern", json::object{{"String", from}}}, {"content", to}};
    };
    json::array normalizers(1, replace(" ", "▁"));
    json::array decoders{replace("▁", " "), json::object{{"type", "ByteFallback"}},
                         json::object{{"type", "Fuse"}}};
    if (file_.number("tokenizer.ggml.add_space_prefix", is_gemma4 ? 0 : 1) != 0) {
      normalizers.insert(normalizers.begin(), json::object{{"type", "Prepend"}, {"prepend", "▁"}});
      decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    }
    json::object model{{"type", "BPE"}, {"byte_fallback", true}, {"fuse_unk", true}};
    if (const auto unknown = special("unknown")) model["unk_token"] = piece(*unknown);
    model["merges"] = is_gemma4 ? stored_merges() : merges_from_scores();
    json::object tokenizer{{"normalizer", {{"type", "Sequence"}, {"normalizers", normalizers}}},
                           {"post_processor", post_processor(true)},
                           {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}}};
    tokenizer["model"] = std::move(model);
    return tokenizer;
  }

  const GgufFile& file_;
  std::vector<std::string_view> pieces_;
  std::vector<double> token_types_;
};

std::string generation_config(const GgufFile& file) {
  json::object config;
  for (const auto& [key, gguf_key] : {std::pair{"temperature", "temp"},
                                      {"top_p", "top_p"},
                                      {"min_p", "min_p"},
                                      {"repetition_penalty", "penalty_repeat"}}) {
    const double value = file.number(std::string("general.sampling.") + gguf_key, NAN);
    // They are stored as f32, which would show 0.6 as 0.60000002.
    if (std::isfinite(value)) config[key] = std::round(value * 1e6) / 1e6;
  }
  const double top_k = file.number("general.sampling.top_k", 0);
  if (top_k >= 1 && top_k <= INT32_MAX) config["top_k"] = static_cast<int32_t>(top_k);
  return json::serialize(config);
}

}  // namespace

GgufText read_gguf_text(const std::filesystem::path& path) {
  const GgufFile file(path);
  const Vocabulary vocabulary(file);
  const GgufValue* embedded = file.find("tokenizer.huggingface.json");
  GgufText text{.tokenizer_json = embedded ? std::string(embedded->text()) : vocabulary.tokenizer_json(),
                .chat_template = std::string(file.text("tokenizer.chat_template", "")),
                .tool_template = std::string(file.text("tokenizer.chat_template.tool_use", "")),
                .stop_tokens = vocabulary.stop_tokens(),
                .generation_config = generation_config(file)};
  for (const auto& [key, gguf_key] : {std::pair{"bos_token", "bos"},
                                      {"eos_token", "eos"},
                                      {"unk_token", "unknown"},
                                      {"pad_token", "padding"}}) {
    if (const auto id = vocabulary.special(gguf_key)) text.special_tokens[key] = vocabulary.piece(*id);
  }
  return text;
}

}  // namespace sluice::checkpoint
