// Embed and NgramEmbed.
#include <algorithm>

#include "backends/cuda/kernels/sparse.h"

#include "backends/cuda/stages/sequences.h"

namespace sluice::cuda {
namespace {

// The rows of several matrices of one encoding, in order.
class StackedMatrix final : public Matrix {
 public:
  StackedMatrix(std::vector<MatrixPtr> shards, int rows)
      : Matrix(rows, shards.front()->columns(), shards.front()->encoding()), shards_(std::move(shards)) {
    for (int end = 0; const MatrixPtr& shard : shards_) ends_.push_back(end += shard->rows());
  }

  void read_row(int row, EncodedRow& out) const override {
    const auto index = std::ranges::upper_bound(ends_, row) - ends_.begin();
    shards_[index]->read_row(row - ends_[index] + shards_[index]->rows(), out);
  }

  void release_rows(int first, int count) const override {
    for (size_t i = 0; i < shards_.size(); ++i) {
      const int start = ends_[i] - shards_[i]->rows();
      const int from = std::max(first, start);
      if (const int end = std::min(first + count, ends_[i]); from < end)
        shards_[i]->release_rows(from - start, end - from);
    }
  }

 private:
  std::vector<MatrixPtr> shards_;
  std::vector<int> ends_;
};

// The step's rows, with each token replaced by the nearest row of one rank's part of a table.
ListId shard_rows(Lowering& lowering, int first, int count) {
  const RowSpace space = lowering.space();
  return lowering.device().lists.add(
      "tokens " + std::to_string(space) + " " + std::to_string(first) + " " + std::to_string(count), 1,
      [=](const StepRows& step, ListId list, StepLists& lists) {
        std::vector<Row> rows;
        rows.reserve(step.of[space].size());
        for (const StepRow& row : step.of[space])
          rows.push_back({std::clamp(row.token - first, 0, count - 1)});
        lists.write(list, rows);
      });
}

// With `table_rows`, each of a row's `heads` takes the table's row from there, and has columns padded to 16.
void add_lookup(Lowering& lowering, const MatrixPtr& table, bool by_position, ListId rows,
                const View& table_rows, int heads, const View& output) {
  Weights& weights = lowering.device().weights;
  const bool is_plain = lowering.precision.float32 || table->encoding().codes == Encoding::Codes::kF32;
  const Constant plain = is_plain ? weights.add_table(table) : std::nullopt;
  const PlacedMatrix packed =
      is_plain ? PlacedMatrix{} : weights.add_matrix({{{table}}}, choose_packing(*table, false));
  lowering.add_stage({table_rows, output}, [=, width = table->columns()](const Launch& launch) {
    static const Kernel kernel{"embed", "embed"};
    const EmbedParams params{packed.at(launch.memory.weights),
                             launch.constant(plain),
                             width,
                             by_position,
                             launch.scratch<int>(table_rows),
                             launch.list<Row>(rows),
                             launch.rows_of(output)};
    launch.run(
        {kernel, {launch.rows, ceil_div(width, kEmbedBlockColumns), heads}, kEmbedThreads, 0, &params});
  });
}

void lower_ngram_embed(Lowering& lowering, int index, const op::NgramEmbed& ngrams) {
  int64_t rows = 0;
  for (const MatrixPtr& shard : ngrams.shards) {
    rows += shard->rows();
    if (shard->encoding() != ngrams.shards.front()->encoding())
      lowering.refuse("shards in different formats");
  }
  if (rows > INT_MAX - kRecordRows) lowering.refuse(std::to_string(rows) + " rows");
  const int heads = static_cast<int>(ngrams.head_sizes.size());
  const View table_rows = lowering.scratch(sizeof(int) * lowering.max_rows() * heads);
  Weights& weights = lowering.device().weights;
  const std::array constants = {weights.add(ngrams.multipliers), weights.add(ngrams.head_sizes),
                                weights.add(ngrams.head_offsets)};
  add_recurrent_stage(lowering, index, {.output = table_rows},
                      [=, sequences = Sequences(lowering, index), tokens = lowering.row_list(),
                       per_ngram = ngrams.heads_per_ngram, separator = ngrams.separator](
                          const Launch& launch, const RecurrentOperands& operands) {
                        static const Kernel kernel{"sparse", "ngram_rows"};
                        const NgramParams params{sequences.list(launch),
                                                 launch.list<Row>(tokens),
                                                 sequences.state(launch),
                                                 launch.constant<int64_t>(constants[0]),
                                                 launch.constant<int64_t>(constants[1]),
                                                 launch.constant<int64_t>(constants[2]),
                                                 heads / per_ngram,
                                                 per_ngram,
                                                 separator,
                                                 launch.scratch<int>(operands.output)};
                        launch.run({kernel, {launch.bounds.sequences, 1, 1}, kNgramThreads, 0, &params});
                      });

  const int width = ngrams.shards.front()->columns();
  const int padded = round_up(width, kMmaColumns);
  const View found = lowering.rows(heads * padded, Dtype::kF32);
  add_lookup(lowering, std::make_shared<StackedMatrix>(ngrams.shards, static_cast<int>(rows)), false,
             lowering.row_list(), table_rows, heads, found);
  respace(lowering, found, lowering.output(index), heads, width, padded, width);
}

}  // namespace

void lower_embed(Lowering& lowering, int index) {
  const Op& op = lowering.node(index).op;
  const auto* embed = std::get_if<op::Embed>(&op);
  if (embed == nullptr) return lower_ngram_embed(lowering, index, std::get<op::NgramEmbed>(op));
  const View output = lowering.output(index);
  if (embed->vocab_size == 0)
    return add_lookup(lowering, embed->table, embed->by_position, lowering.row_list(), {}, 1, output);
  const int count = embed->table->rows();
  add_lookup(lowering, embed->table, false, shard_rows(lowering, embed->first_token, count), {}, 1, output);
  RowOp keep{RowOp::Kind::kKeepTokens, embed->table->columns()};
  keep.keep_tokens = {embed->first_token, embed->first_token + count};
  lowering.add_row_op({keep, {output}, output});
}

}  // namespace sluice::cuda
