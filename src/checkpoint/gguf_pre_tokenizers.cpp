#include "checkpoint/gguf_pre_tokenizers.h"

#include <algorithm>

namespace sluice::checkpoint {
namespace {

std::vector<PreTokenizer> pre_tokenizers() {
  const std::string endings = R"((?i:'s|'t|'re|'ve|'m|'ll|'d))";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string symbols = R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces;
  const std::string paths = R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces;
  // `narrowing` ends each class of letters.
  const auto cased = [&](const std::string& tail, const std::string& narrowing = "") {
    const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M})" + narrowing + "]";
    const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M})" + narrowing + "]";
    return lead + upper + "*" + lower + "+" + tail + "|" + lead + upper + "+" + lower + "*" + tail;
  };
  const std::string cl100k = endings + "|" + lead + R"(\p{L}+|\p{N}{1,3})" + symbols;
  const std::string o200k = cased(endings + "?") + R"(|\p{N}{1,3})" + paths;
  return {
      {.names = {"gpt-2"}},
      {.names = {"smollm", "refact", "starcoder"}, .splits_digits = true},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"},
       .patterns = {cl100k},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"glm4", "glm5"}, .patterns = {cl100k}, .ignore_merges = true},
      {.names = {"dbrx", "smaug-bpe"}, .patterns = {cl100k}},
      {.names = {"qwen2", "deepseek-r1-qwen"},
       .patterns = {endings + "|" + lead + R"(\p{L}+|\p{N})" + symbols},
       .normalizes_nfc = true},
      {.names = {"qwen35"},
       .patterns = {endings + "|" + lead + R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces},
       .normalizes_nfc = true},
      {.names = {"seed-coder"},
       .patterns = {endings + "|" + lead + R"(\p{L}+|\p{N}| ?[^\s\p{L}\p{N}\r\n]+)" + spaces}},
      {.names = {"tekken", "pixtral"},
       .patterns = {cased("") + R"(|\p{N})" + paths},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"gpt-4o", "llama4"}, .patterns = {o200k}, .ignore_merges = true},
      {.names = {"minimax-m2"}, .patterns = {o200k}},
      {.names = {"kimi-k2"},
       .patterns = {R"(\p{Han}+|)" + cased(endings + "?", R"(&&[^\p{Han}])") + R"(|\p{N}{1,3})" + symbols},
       .ignore_merges = true},
      {.names = {"deepseek-v3", "joyai-llm"},
       .patterns =
           {R"(\p{N}{1,3})", R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)",
            R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)" +
                spaces}},
  };
}

}  // namespace

std::optional<PreTokenizer> find_pre_tokenizer(std::string_view name) {
  for (const PreTokenizer& known : pre_tokenizers()) {
    if (std::ranges::count(known.names, name) > 0) return known;
  }
  return std::nullopt;
}

}  // namespace sluice::checkpoint
