#include "cli/bench_flags.h"

#include <fmt/core.h>

#include <cstring>
#include <fstream>

#include "checkpoint/checkpoint.h"

namespace sluice::cli {

FlagSection dataset_flags(std::string_view num_prompts) {
  using enum FlagType;
  return {
      "Data set",
      {
          {"--dataset-name", kText, "", "The default is sharegpt with --dataset-path, and else random.",
           "random sharegpt prefix_repetition"},
          {"--dataset-path", kText, "", "ShareGPT's JSON file."},
          {"--num-prompts", kSize, num_prompts, "How many requests to measure.", "1 10000000"},
          {"--num-warmups", kSize, "0", "Unmeasured requests that are sent first.", "0 10000000"},
          {"--random-input-len --input-len --prefix-repetition-suffix-len", kSize, "",
           "Tokens in each prompt, after its prefix: 512 in serve, 1,024 in throughput, 256 in "
           "prefix_repetition.",
           "1 10000000"},
          {"--random-output-len --output-len --sharegpt-output-len --prefix-repetition-output-len", kSize, "",
           "Tokens in each reply: 128, or in sharegpt as many as the recorded reply has.", "1 10000000"},
          {"--random-prefix-len --prefix-len --prefix-repetition-prefix-len", kSize, "",
           "Further tokens that prompts start with: none, or 256 in prefix_repetition.", "0 10000000"},
          {"--prefix-repetition-num-prefixes", kSize, "10", "How many different prefixes there are.", "1"},
          {"--random-range-ratio", kNumber, "0", "Random lengths vary by this share, both ways.", "0 1"},
          {"--disable-shuffle", kSwitch, "", "Keeps the data set's order."},
          {"--oversample", kSwitch, "true", "Repeats conversations if the file has too few."},
      }};
}

client::DatasetOptions dataset_options(const Settings& settings, int input_len) {
  using enum client::DatasetOptions::Name;
  const std::string name = settings.text("--dataset-name");
  const std::string path = settings.text("--dataset-path");
  const bool repeats = name == "prefix_repetition";
  const bool recorded = name == "sharegpt" || (name.empty() && !path.empty());
  if (recorded == path.empty())
    throw UsageError(recorded ? "--dataset-name sharegpt needs --dataset-path"
                              : "--dataset-path is only for sharegpt, not " + name);
  const auto length = [&](std::string_view flag, int otherwise) {
    return settings.given(flag) ? settings.integer(flag) : otherwise;
  };
  client::DatasetOptions options{
      .name = recorded ? kShareGpt : kRandom,
      .num_prompts = settings.integer("--num-prompts"),
      .input_len = length("--random-input-len", repeats ? 256 : input_len),
      .output_len = length("--random-output-len", recorded ? 0 : 128),
      .prefix_len = length("--random-prefix-len", repeats ? 256 : 0),
      .num_prefixes = repeats ? settings.integer("--prefix-repetition-num-prefixes") : 1,
      .range_ratio = settings.number("--random-range-ratio"),
      .shuffle = !settings.on("--disable-shuffle"),
      .oversample = settings.on("--oversample"),
      .seed = static_cast<uint64_t>(settings.size("--seed"))};
  if (!recorded) return options;
  for (const char* flag : {"--random-input-len", "--random-prefix-len", "--random-range-ratio"}) {
    if (settings.given(flag))
      fmt::print(stderr, "{}: no effect. ShareGPT's prompts are sent as they are.\n", flag);
  }
  std::optional<std::string> text = checkpoint::read_text(path);
  if (!text) throw UsageError(fmt::format("--dataset-path names {}, which does not exist", path));
  options.sharegpt = std::move(*text);
  return options;
}

void write_result(const std::filesystem::path& file, const json::object& result, bool append) {
  if (file.empty()) return;
  std::ofstream stream(file, append ? std::ios::app : std::ios::out);
  stream << api::to_json(result) << '\n' << std::flush;
  if (!stream)
    throw std::runtime_error(fmt::format("cannot write {}: {}", file.string(), std::strerror(errno)));
}

}  // namespace sluice::cli
