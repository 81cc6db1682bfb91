#include "chat/prompt/infill.h"

#include <algorithm>

#include "sluice/error.h"

namespace sluice::chat {
namespace {

struct Spelling {
  std::string_view prefix;
  std::string_view suffix;
  std::string_view middle;
  bool suffix_first = false;
};

constexpr Spelling kSpellings[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},        // Qwen, CodeGemma, Granite 4
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},              // StarCoder, Granite 3
    {"<fim-prefix>", "<fim-suffix>", "<fim-middle>"},              // SantaCoder
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},        // DeepSeek
    {"<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"},     // GLM
    {"▁<PRE>", "▁<SUF>", "▁<MID>"},                                // Code Llama
    {"<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", true},  // Seed-Coder
    {"[PREFIX]", "[SUFFIX]", "", true},                            // Codestral
};

constexpr std::string_view kRepositories[] = {"<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>"};
constexpr std::string_view kFileSeparators[] = {"<|file_sep|>", "<file_sep>", "<|file_separator|>"};
constexpr std::string_view kOtherEnds[] = {"<|fim_pad|>",   "<fim_pad>",       "<fim-pad>", "▁<EOT>",
                                           "<|endoftext|>", "<|end_of_text|>", "<eos>"};

}  // namespace

InfillFormat::InfillFormat(const text::Tokenizer& tokenizer, const Dialect& dialect, bool escapes) {
  const auto has = [&](std::string_view token) { return token.empty() || tokenizer.find(token).has_value(); };
  const auto* spelling = std::ranges::find_if(kSpellings, [&](const Spelling& entry) {
    return has(entry.prefix) && has(entry.suffix) && has(entry.middle);
  });
  if (spelling == std::end(kSpellings)) return;
  prefix_ = spelling->prefix;
  suffix_ = spelling->suffix;
  middle_ = spelling->middle;
  suffix_first_ = spelling->suffix_first;
  suffix_token_ = tokenizer.find(suffix_);
  if (const auto* found = std::ranges::find_if(kRepositories, has); found != std::end(kRepositories))
    repository_ = *found;
  if (const auto* found = std::ranges::find_if(kFileSeparators, has); found != std::end(kFileSeparators))
    file_separator_ = *found;

  std::vector<std::string_view> markers = {prefix_, suffix_, middle_, repository_, file_separator_};
  markers.insert(markers.end(), std::begin(kOtherEnds), std::end(kOtherEnds));
  std::string all;
  for (const std::string_view marker : markers) {
    const std::optional<text::Token> token = marker.empty() ? std::nullopt : tokenizer.find(marker);
    if (token) ends_.push_back(*token);
    all += marker;
  }
  escaper_.emplace(tokenizer, dialect, all, escapes);
}

// As llama.cpp lays them out, which follows Qwen2.5-Coder's repository-level format.
std::string InfillFormat::other_files(const TextInput& input) const {
  if (input.other_files.empty()) return {};
  std::string text = repository_.empty() ? "" : std::string(repository_) + "myproject\n";
  for (const SourceFile& file : input.other_files) {
    text += file_separator_.empty() ? "\n\n--- snippet ---\n\n"
                                    : std::string(file_separator_) + escaper_->text(file.name) + "\n";
    text += escaper_->text(file.text);
  }
  return file_separator_.empty() ? text : text.append(file_separator_).append("filename\n");
}

std::string InfillFormat::render(const TextInput& input) const {
  if (!suffix_token_) {
    throw RequestError(
        "suffix",
        "suffix cannot be used with this model, as its vocabulary has no fill-in-the-middle tokens");
  }
  const std::string before = std::string(prefix_) + escaper_->text(input.text);
  const std::string after = std::string(suffix_) + escaper_->text(input.suffix.value_or(""));
  return other_files(input).append(suffix_first_ ? after + before : before + after).append(middle_);
}

std::span<const text::Token> InfillFormat::ends(std::span<const text::Token> prompt) const {
  if (!suffix_token_ || std::ranges::find(prompt, *suffix_token_) == prompt.end()) return {};
  return ends_;
}

}  // namespace sluice::chat
