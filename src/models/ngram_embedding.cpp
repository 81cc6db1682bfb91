#include "models/ngram_embedding.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace sluice::models {
namespace {

constexpr uint64_t kGoldenGamma = 0x9E3779B97F4A7C15;

uint64_t splitmix64(uint64_t value) {
  value += kGoldenGamma;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

// Odd, and small enough that no product with a token overflows.
std::vector<int64_t> seeded_multipliers(const Config& config, int count, int index) {
  constexpr uint64_t kLayerStride = 10007;
  const uint64_t half_bound = INT64_MAX / config.size("vocab_size") / 2;
  const uint64_t seed = config.integer("seed", 0, INT_MAX) + kLayerStride * index;
  std::vector<int64_t> multipliers(count);
  for (int i = 0; i < count; ++i)
    multipliers[i] = static_cast<int64_t>(2 * (splitmix64(seed + kGoldenGamma * (i + 1)) % half_bound) + 1);
  return multipliers;
}

bool is_prime(int64_t value) {
  for (int64_t divisor = 2; divisor * divisor <= value; ++divisor) {
    if (value % divisor == 0) return false;
  }
  return value >= 2;
}

// The heads of all layers take the primes from ngram_vocab_size_base up, in turn.
std::vector<int64_t> prime_sizes(const Config& config, int heads, int index) {
  std::vector<int64_t> primes;
  for (int64_t value = config.size("ngram_vocab_size_base"); std::ssize(primes) < (index + 1) * heads;
       ++value) {
    if (is_prime(value)) primes.push_back(value);
  }
  return {primes.end() - heads, primes.end()};
}

// As in transformers, the checkpoint's own constants win over those that follow from the config.
void read_stored(const Weights& weights, const std::string& name, std::vector<int64_t>& values) {
  if (!weights.has(name)) return;
  const Tensor stored = weights.tensor(name, {std::ssize(values)});
  if (stored.dtype != DType::kI64)
    throw std::runtime_error("tensor " + stored.name + " is " + std::string(dtype_name(stored.dtype)) +
                             " where I64 is needed; use another checkpoint");
  if (stored.data != nullptr) std::memcpy(values.data(), stored.data, stored.bytes());
}

// A GGUF file lists these constants, and not the settings that they follow from.
void read_listed(const Builder& b, std::string_view gguf_key, std::vector<int64_t>& values) {
  const std::vector<double> listed = b.config.numbers(gguf_key);
  if (std::ranges::equal(listed, values, {}, {}, [](int64_t value) { return static_cast<double>(value); }))
    return;
  if (listed.size() != values.size() ||
      std::ranges::any_of(listed, [](double value) { return value < 0 || value >= 0x1p53; }))
    b.config.refuse(gguf_key, "a list of " + std::to_string(values.size()) + " whole numbers below 2^53");
  values.assign(listed.begin(), listed.end());
}

std::vector<MatrixPtr> load_shards(const Builder& b, const std::string& table, int64_t rows, int width) {
  // A GGUF file does not say how many rows pad the table.
  if (const Shape stored = b.weights.stored_shape(table + ".weight"); b.weights.is_gguf() && !stored.empty())
    rows = stored.front();
  if (!b.weights.has(table + ".shard_0")) return {b.weights.unpermuted_matrix(table, {rows, width})};
  std::vector<MatrixPtr> shards;
  int64_t found = 0;
  for (std::string name = table + ".shard_0"; b.weights.has(name);
       name = table + ".shard_" + std::to_string(shards.size())) {
    const Shape stored = b.weights.stored_shape(name + ".weight");
    if (stored.empty()) refuse_missing(name + ".weight");
    shards.push_back(b.weights.unpermuted_matrix(name, {stored.front(), width}));
    found += stored.front();
  }
  if (found != rows) refuse_shape(table + ".shard_*", {found, width}, shape_text({rows, width}));
  return shards;
}

}  // namespace

Value ngram_embedding(Builder& b, const std::string& prefix, int index) {
  const Config& config = b.config;
  const int ngram_size = config.integer("ngram_size", 2, 16);
  op::NgramEmbed embed{.multipliers = seeded_multipliers(config, ngram_size, index),
                       .heads_per_ngram = config.integer("heads_per_ngram", 1, 64)};
  const int heads = (ngram_size - 1) * embed.heads_per_ngram;
  const int width = config.size("ple_embed_dim", config.size("hidden_size"));
  if (width % heads != 0)
    config.refuse("ple_embed_dim", "a multiple of the " + std::to_string(heads) + " n-gram heads");

  embed.head_sizes = prime_sizes(config, heads, index);
  int64_t rows = 0;
  for (const int64_t size : embed.head_sizes) embed.head_offsets.push_back(std::exchange(rows, rows + size));
  const int64_t multiple = config.size("make_ngram_vocab_size_divisible_by");
  rows = (rows + multiple - 1) / multiple * multiple;
  if (rows > INT_MAX) config.refuse("ngram_vocab_size_base", "small enough for a table of under 2^31 rows");
  if (b.weights.is_gguf()) {
    read_listed(b, "ple.layer_multipliers", embed.multipliers);
    read_listed(b, "ple.head_vocab_sizes", embed.head_sizes);
    read_listed(b, "ple.head_offsets", embed.head_offsets);
  } else {
    read_stored(b.weights, prefix + "layer_multipliers", embed.multipliers);
    read_stored(b.weights, prefix + "ngram_heads_vocab_sizes", embed.head_sizes);
    read_stored(b.weights, prefix + "ngram_heads_offsets", embed.head_offsets);
  }
  embed.shards = load_shards(b, b.weights.is_gguf() ? "embed_tokens_per_layer" : prefix + "ngram_embedding",
                             rows, width / heads);

  const std::vector<double> ends = config.has_list("eos_token_id")
                                       ? config.numbers("eos_token_id")
                                       : std::vector{config.number("eos_token_id")};
  if (ends.empty() || ends.front() < 0 || ends.front() >= config.size("vocab_size"))
    config.refuse("eos_token_id", "a token");
  embed.separator = static_cast<int>(ends.front());
  return b.graph.add(std::move(embed));
}

}  // namespace sluice::models
