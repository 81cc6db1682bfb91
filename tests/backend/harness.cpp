#include "backend/harness.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/instruction_sets.h"
#include "graph/numbers.h"

namespace sluice::test {
namespace {

using Codes = Encoding::Codes;

void set_float_codes(const Encoding& encoding, const std::vector<float>& values, EncodedRow& row) {
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t half = encoding.codes == Codes::kF16 ? float_to_f16(values[i]) : float_to_bf16(values[i]);
    const size_t bytes = encoding.code_bytes();
    std::memcpy(&row.codes[i * bytes], bytes == 4 ? static_cast<const void*>(&values[i]) : &half, bytes);
  }
}

void set_random_entries(const Codebook& codebook, std::mt19937& random, EncodedRow& row) {
  for (size_t first = 0; first < row.codes.size(); first += codebook.width) {
    const size_t entry = random() % (codebook.values.size() / codebook.width);
    for (int i = 0; i < codebook.width; ++i) {
      const int sign = codebook.has_signs && random() % 2 == 0 ? -1 : 1;
      row.codes.at(first + i) =
          static_cast<uint8_t>(128 + sign * codebook.values[entry * codebook.width + i]);
    }
  }
}

int code_count(Codes codes) {
  if (codes == Codes::kUint8 || codes == Codes::kE4M3) return 256;
  return codes == Codes::kUint6 ? 64 : codes == Codes::kUint5 ? 32 : 16;
}

}  // namespace

RowsMatrix::RowsMatrix(int rows, int columns, const Encoding& encoding)
    : Matrix(rows, columns, encoding), encoded(rows) {
  for (EncodedRow& row : encoded) row.resize(encoding, columns);
}

MatrixPtr matrix_of(int rows, int columns, const std::function<float(int, int)>& weight) {
  auto matrix = std::make_shared<RowsMatrix>(rows, columns, Encoding{});
  std::vector<float> values(columns);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) values[column] = weight(row, column);
    set_float_codes({}, values, matrix->encoded[row]);
  }
  return matrix;
}

std::vector<Token> counting(int count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

Harness::Harness(const Graph& graph, const CpuOptions& options, std::vector<std::vector<Token>> sequences)
    : Harness(
          [&](Limits limits) {
            const cpu::CpuBackend backend = options.backend();
            limits.blocks.resize(backend.profile(graph, limits).layout.groups.size(), limits.blocks.front());
            return backend.compile(graph, limits);
          },
          std::move(sequences)) {}

Harness::Harness(const Compile& compile, std::vector<std::vector<Token>> sequences, int spread)
    : sequences_(std::move(sequences)), logits_(sequences_.size()) {
  const int count = static_cast<int>(sequences_.size());
  int longest = 0;
  for (const auto& tokens : sequences_) longest = std::max(longest, static_cast<int>(tokens.size()));
  const int blocks_each = longest / kBlockTokens + 1;
  std::vector<BlockId> blocks = counting((count + 1) * blocks_each);
  for (BlockId& block : blocks) block *= spread;
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937(1));
  for (auto first = blocks.begin(); first != blocks.end(); first += blocks_each)
    blocks_.emplace_back(first, first + blocks_each);
  slots_ = counting(count + 1);

  const int pool = spread * static_cast<int>(blocks.size());
  runner_ = compile({count * longest, count, count * longest, longest, {pool}, count + 1});
}

int Harness::rows_left(int sequence) const {
  return static_cast<int>(sequences_[sequence].size() - logits_[sequence].size());
}

void Harness::step(const std::vector<Chunk>& chunks, int logit_period) {
  StepInput batch;
  std::vector<std::pair<int, int>> wanted;
  std::vector<int> accepted;
  for (const auto [sequence, known, right, wrong] : chunks) {
    const int rows = known + right;
    const int position = static_cast<int>(logits_[sequence].size());
    const std::vector<std::vector<BlockId>> tables(runner_->cache_layout().groups.size(), blocks_[sequence]);
    batch.sequences.push_back(
        {static_cast<int>(batch.tokens.size()), rows + wrong, position, tables, slots_[sequence]});
    batch.sequences.back().draft_rows = right + wrong;
    accepted.push_back(right);
    logits_[sequence].resize(position + rows);
    for (int at = position; at < position + rows; ++at) {
      if (at % logit_period == 0) {
        batch.logit_rows.push_back(static_cast<int>(batch.tokens.size()));
        wanted.emplace_back(sequence, at);
      }
      batch.tokens.push_back(sequences_[sequence][at]);
    }
    for (int at = 0; at < wrong; ++at) batch.tokens.push_back(sequences_[sequence][at]);
  }
  const StepId step = runner_->forward(batch);
  if (std::ranges::any_of(accepted, [](int count) { return count > 0; })) runner_->accept_drafts(accepted);
  const std::span<const float> values = runner_->read_output(step, output_);
  for (auto row = values.begin(); const auto& [sequence, at] : wanted) {
    const size_t width = values.size() / wanted.size();
    logits_[sequence][at].assign(row, row + width);
    row += width;
  }
}

const Table& Harness::run(int sequence, int chunk_rows) {
  logits_[sequence].clear();
  while (rows_left(sequence) > 0) step({{sequence, std::min(chunk_rows, rows_left(sequence))}});
  return logits_[sequence];
}

void Harness::relocate(int sequence) {
  const CacheLayout& layout = runner_->cache_layout();
  const std::vector<BlockId>& from = blocks_[sequence];
  const std::vector<BlockId>& to = blocks_.back();
  for (int group = 0; group < std::ssize(layout.groups); ++group) {
    std::vector<std::byte> bytes(layout.groups[group].block_bytes);
    for (size_t i = 0; i < from.size(); ++i) {
      runner_->read_block(group, from[i], bytes);
      i % 2 == 0 ? runner_->write_block(group, to[i], bytes) : runner_->copy_block(group, from[i], to[i]);
    }
  }
  std::vector<std::byte> state(layout.state_bytes);
  runner_->read_state(slots_[sequence], state);
  sequence % 2 == 0 ? runner_->write_state(slots_.back(), state)
                    : runner_->copy_state(slots_[sequence], slots_.back());
  std::swap(blocks_[sequence], blocks_.back());
  std::swap(slots_[sequence], slots_.back());
}

Graph up_to_output(const Graph& graph, const std::string& name) {
  Graph prefix;
  for (const KvCache& cache : graph.caches()) prefix.add_cache(cache);
  for (const Node& node : std::span(graph.nodes()).first(graph.outputs().at(name).node + 1))
    prefix.add(node.op, node.inputs);
  return prefix;
}

void expect_exact_rollback(const std::function<Harness(std::vector<std::vector<Token>>)>& make_harness) {
  std::mt19937 random(3);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  std::vector<std::vector<Token>> sequences(3, std::vector<Token>(60));
  for (std::vector<Token>& tokens : sequences) std::ranges::generate(tokens, [&] { return below(40); });
  Harness drafting = make_harness(sequences);
  constexpr int kLongestChunk = 12;
  while (true) {
    std::vector<Harness::Chunk> chunks;
    for (int sequence = 0; sequence < 3; ++sequence) {
      if (drafting.rows_left(sequence) < kLongestChunk) continue;
      const int draft = below(4) == 0 ? 0 : 1 + below(10);
      const int right = below(draft + 1);
      chunks.push_back({sequence, 1 + below(2), right, below(2) == 0 ? 0 : draft - right});
    }
    if (chunks.empty()) break;
    drafting.step(chunks);
  }
  Harness plain = make_harness(sequences);
  for (int sequence = 0; sequence < 3; ++sequence) {
    drafting.step({{sequence, drafting.rows_left(sequence)}});
    EXPECT_EQ(largest_difference(drafting.logits(sequence), plain.run(sequence, 20)), 0) << sequence;
  }
}

double largest_difference(const Table& a, const Table& b) {
  if (a.empty() || a.size() != b.size()) return INFINITY;
  double largest = 0;
  for (size_t row = 0; row < a.size(); ++row) {
    if (a[row].size() != b[row].size()) return INFINITY;
    for (size_t column = 0; column < a[row].size(); ++column) {
      const double difference = std::abs(a[row][column] - b[row][column]);
      largest = std::isnan(difference) ? INFINITY : std::max(largest, difference);
    }
  }
  return largest;
}

void OnEachInstructionSet::SetUp() {
  if (std::ranges::count(cpu::instruction_sets(), GetParam()) == 0)
    GTEST_SKIP() << "this CPU has no " << GetParam();
}

CpuOptions OnEachInstructionSet::options(bool float32, int threads) const {
  return {.threads = threads, .precision = {.float32 = float32}, .instruction_set = GetParam()};
}

std::vector<float> WithRandomWeights::normal(int count, float deviation) {
  std::vector<float> values(count);
  std::normal_distribution<float> distribution(0, deviation);
  for (float& value : values) value = distribution(random_);
  return values;
}

std::vector<Token> WithRandomWeights::tokens(int count, int vocabulary) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random_() % vocabulary);
  return tokens;
}

std::shared_ptr<RowsMatrix> WithRandomWeights::weights(int rows, int columns, const Encoding& encoding) {
  auto matrix = std::make_shared<RowsMatrix>(rows, columns, encoding);
  const float deviation = 1 / std::sqrt(static_cast<float>(columns));
  const auto fill = [&](std::vector<uint8_t>& bytes, int low, int count) {
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(low + random_() % count);
  };
  for (EncodedRow& row : matrix->encoded) {
    if (encoding.is_plain()) {
      set_float_codes(encoding, normal(columns, deviation), row);
      continue;
    }
    fill(row.codes, 0, encoding.used_bits != 0 ? 1 << encoding.used_bits : code_count(encoding.codes));
    if (encoding.codebook != nullptr) set_random_entries(*encoding.codebook, random_, row);
    const float typical_code =
        encoding.codes == Codes::kIq4 ? 128 : static_cast<float>(code_count(encoding.codes)) / 2;
    float typical_scale = 1;
    if (encoding.sub_block_scales == Encoding::SubBlockScales::kInt8) {
      fill(row.sub_block_scales, 0, 256);
      fill(row.sub_block_offsets, 0, 256);
      typical_scale = 64;
    } else {
      // From a quarter to four.
      encoding.sub_block_scales == Encoding::SubBlockScales::kE4M3 ? fill(row.sub_block_scales, 0x28, 32)
                                                                   : fill(row.sub_block_scales, 125, 5);
    }
    row.scales = normal(static_cast<int>(row.scales.size()), deviation / typical_code / typical_scale);
    row.offsets = normal(static_cast<int>(row.offsets.size()), deviation / typical_scale / 2);
    for (auto* part : {&row.scales, &row.offsets}) {
      const float unit = encoding.codebook != nullptr ? encoding.codebook->unit : encoding.f16_scales ? 1 : 0;
      for (float& value : *part) value = unit != 0 ? f16_to_float(float_to_f16(value / unit)) * unit : value;
    }
  }
  return matrix;
}

Value WithRandomWeights::input(Graph& graph, int vocabulary, int width) {
  const std::vector<float> values = normal(vocabulary * width);
  return graph.add(op::Embed{
      matrix_of(vocabulary, width, [&](int row, int column) { return values[row * width + column]; })});
}

Graph WithRandomWeights::every_recurrent_op(int vocabulary) {
  Graph graph;
  const auto of = [&](int width) { return input(graph, vocabulary, width); };
  const std::vector<Value> results = {
      graph.add(op::CausalConv{4, normal(4 * 531)}, {of(531)}),
      graph.add(op::CausalConv{3, normal(3 * 9), normal(9), Activation::kIdentity, 3}, {of(9)}),
      graph.add(op::GatedDelta{1, 2, 12, 10, {0.01F, 0.3F}, normal(2)}, {of(44), of(2), of(2)}),
      graph.add(op::GatedDelta{1, 1, 10, 70, {0.3F}, normal(10), true}, {of(90), of(10), of(1)}),
      graph.add(op::SelectiveScan{2, 5, 1, 9, {0.01F, 0.3F}, normal(2), normal(2), 0.1F, 1.5F},
                {of(28), of(2)}),
      graph.add(op::Compress{3, 70}, {of(70)}),
      graph.add(op::Compress{4, 5, true, normal(40)}, {of(10), of(10)}),
      graph.add(op::NgramEmbed{{weights(21, 5), weights(19, 5)},
                               {1000003, 998244353, 77777777777},
                               2,
                               {7, 11, 5, 17},
                               {0, 7, 18, 23},
                               3})};
  graph.add(op::Concat{}, results);
  return graph;
}

std::vector<std::string> all_instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : cpu::known_instruction_sets()) names.emplace_back(set.name);
  return names;
}

}  // namespace sluice::test
