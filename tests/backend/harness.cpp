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

Runner::Runner(const Graph& graph, const cpu::Options& options, std::vector<std::vector<Token>> sequences)
    : Runner(
          [&](Limits limits) {
            const cpu::Backend backend(options);
            limits.blocks.resize(backend.cache_layout(graph).groups.size(), limits.blocks.front());
            return backend.compile(graph, limits);
          },
          std::move(sequences)) {}

Runner::Runner(const Compile& compile, std::vector<std::vector<Token>> sequences, int spread)
    : sequences_(std::move(sequences)), logits_(sequences_.size()) {
  const int count = static_cast<int>(sequences_.size());
  int longest = 0;
  for (const auto& tokens : sequences_) longest = std::max(longest, static_cast<int>(tokens.size()));
  const int pages_each = longest / kBlockTokens + 1;
  std::vector<BlockId> pages = counting((count + 1) * pages_each);
  for (BlockId& page : pages) page *= spread;
  std::shuffle(pages.begin(), pages.end(), std::mt19937(1));
  for (auto first = pages.begin(); first != pages.end(); first += pages_each)
    pages_.emplace_back(first, first + pages_each);
  slots_ = counting(count + 1);

  const int pool = spread * static_cast<int>(pages.size());
  program_ = compile({count * longest, count, count * longest, longest, {pool}, count + 1});
}

int Runner::rows_left(int sequence) const {
  return static_cast<int>(sequences_[sequence].size() - logits_[sequence].size());
}

void Runner::step(const std::vector<Chunk>& chunks, int logit_period) {
  StepInput batch;
  std::vector<std::pair<int, int>> wanted;
  for (const auto [sequence, rows] : chunks) {
    const int position = static_cast<int>(logits_[sequence].size());
    const std::vector<std::vector<BlockId>> tables(program_->cache_layout().groups.size(), pages_[sequence]);
    batch.sequences.push_back(
        {static_cast<int>(batch.tokens.size()), rows, position, tables, slots_[sequence]});
    logits_[sequence].resize(position + rows);
    for (int at = position; at < position + rows; ++at) {
      if (at % logit_period == 0) {
        batch.logit_rows.push_back(static_cast<int>(batch.tokens.size()));
        wanted.emplace_back(sequence, at);
      }
      batch.tokens.push_back(sequences_[sequence][at]);
    }
  }
  auto row = program_->run(batch).begin();
  for (const auto& [sequence, at] : wanted) {
    logits_[sequence][at].assign(row, row + program_->vocab_size());
    row += program_->vocab_size();
  }
}

const Table& Runner::run(int sequence, int chunk_rows) {
  logits_[sequence].clear();
  while (rows_left(sequence) > 0) step({{sequence, std::min(chunk_rows, rows_left(sequence))}});
  return logits_[sequence];
}

void Runner::relocate(int sequence) {
  const CacheLayout& layout = program_->cache_layout();
  const std::vector<BlockId>& from = pages_[sequence];
  const std::vector<BlockId>& to = pages_.back();
  for (int group = 0; group < std::ssize(layout.groups); ++group) {
    std::vector<std::byte> bytes(layout.groups[group].block_bytes);
    for (size_t i = 0; i < from.size(); ++i) {
      program_->read_block(group, from[i], bytes);
      i % 2 == 0 ? program_->write_block(group, to[i], bytes) : program_->copy_block(group, from[i], to[i]);
    }
  }
  std::vector<std::byte> state(layout.state_bytes);
  program_->read_state(slots_[sequence], state);
  sequence % 2 == 0 ? program_->write_state(slots_.back(), state)
                    : program_->copy_state(slots_[sequence], slots_.back());
  std::swap(pages_[sequence], pages_.back());
  std::swap(slots_[sequence], slots_.back());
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

cpu::Options OnEachInstructionSet::options(bool float32, int threads) const {
  return {.threads = threads, .float32 = float32, .instruction_set = GetParam()};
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
    fill(row.codes, 0, code_count(encoding.codes));
    const float typical_code =
        encoding.codes == Codes::kIq4 ? 128 : static_cast<float>(code_count(encoding.codes)) / 2;
    float typical_factor = 1;
    if (encoding.factors == Encoding::Factors::kInt8) {
      fill(row.factors, 0, 256);
      fill(row.offset_factors, 0, 256);
      typical_factor = 64;
    } else {
      // From a quarter to four.
      encoding.factors == Encoding::Factors::kE4M3 ? fill(row.factors, 0x28, 32) : fill(row.factors, 125, 5);
    }
    row.scales = normal(static_cast<int>(row.scales.size()), deviation / typical_code / typical_factor);
    row.offsets = normal(static_cast<int>(row.offsets.size()), deviation / typical_factor / 2);
    for (auto* part : {&row.scales, &row.offsets}) {
      for (float& value : *part) value = encoding.f16_scales ? f16_to_float(float_to_f16(value)) : value;
    }
  }
  return matrix;
}

Value WithRandomWeights::input(Graph& graph, int vocabulary, int width) {
  const std::vector<float> values = normal(vocabulary * width);
  return graph.add(op::Embed{
      matrix_of(vocabulary, width, [&](int row, int column) { return values[row * width + column]; })});
}

std::vector<std::string> all_instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : cpu::known_instruction_sets()) names.emplace_back(set.name);
  return names;
}

}  // namespace sluice::test
