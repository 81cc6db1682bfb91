#include "cli/speculative_config.h"

#include <fmt/format.h>

#include <algorithm>

#include "api/field.h"
#include "base/log.h"
#include "cli/unused_keys.h"
#include "sluice/error.h"

namespace sluice::cli {
namespace {

using Method = SpeculativeConfig::Method;

constexpr int kMaxTokens = 64;

// vLLM takes a lookup's name in `model` too.
bool names_lookup(std::string_view model) {
  return model == "ngram" || model == "[ngram]" || model == "suffix";
}

std::optional<Method> method_of(const api::Field& given) {
  const std::string_view model = given["model"].text();
  if (!given["method"] && !names_lookup(model)) return model.empty() ? Method::kAuto : Method::kDraftModel;
  const std::string_view name = given["method"] ? given["method"].text() : model;
  if (name.starts_with("ngram") || name == "[ngram]") return Method::kNgram;
  if (name == "suffix") return Method::kSuffix;
  if (name == "draft_model") return Method::kDraftModel;
  if (name == "mtp" || name.ends_with("_mtp")) return Method::kMtp;
  if (name == "eagle3") return Method::kEagle3;
  return std::nullopt;
}

SpeculativeConfig read_config(const Settings& settings) {
  const json::value value = settings.value("--speculative-config");
  const api::Field given(value, "--speculative-config");
  if (!settings.on("--speculation")) {
    if (given) log::info("--speculative-config: no effect, because of --no-speculation.");
    return {.method = Method::kNone};
  }
  if (!given) return {};
  const std::optional<Method> method = method_of(given);
  if (!method) {
    log::info(fmt::format(
        "--speculative-config: no effect. The method {} is not supported; suffix, ngram, mtp, eagle3 and "
        "draft_model are. Drafts come from the defaults.",
        given["method"].text()));
    return {};
  }
  note_unused_keys(given, {"method", "model", "revision", "num_speculative_tokens", "prompt_lookup_min",
                           "prompt_lookup_max", "suffix_decoding_max_tree_depth",
                           "suffix_decoding_max_cached_requests", "suffix_decoding_corpus_tokens"});

  SpeculativeConfig config{.method = *method};
  if (method == Method::kDraftModel || method == Method::kEagle3) given["model"].required();
  const bool is_lookup = method == Method::kNgram || method == Method::kSuffix;
  if (!is_lookup) config.model = given["model"].text();
  if (given["revision"]) config.revision = given["revision"].text();
  config.num_speculative_tokens = given["num_speculative_tokens"].integer(1, kMaxTokens);
  config.prompt_lookup_min = given["prompt_lookup_min"].integer(1, kMaxTokens);
  config.prompt_lookup_max =
      given["prompt_lookup_max"].integer(config.prompt_lookup_min.value_or(is_lookup ? 1 : 0), kMaxTokens);
  const auto read = [&](std::string_view key, int lowest, int highest, int& field) {
    field = given[key].integer(lowest, highest).value_or(field);
  };
  read("suffix_decoding_max_tree_depth", 1, 1024, config.suffix_decoding_max_tree_depth);
  read("suffix_decoding_max_cached_requests", 0, INT_MAX, config.suffix_decoding_max_cached_requests);
  read("suffix_decoding_corpus_tokens", 0, 1 << 26, config.suffix_decoding_corpus_tokens);
  return config;
}

}  // namespace

SpeculativeConfig speculative_config(const Settings& settings) {
  try {
    return read_config(settings);
  } catch (const RequestError& error) {
    throw UsageError(error.what());
  }
}

}  // namespace sluice::cli
