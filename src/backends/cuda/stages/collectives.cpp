// What tensor-parallel ranks exchange: the all-reduces, and the logits.
#include <algorithm>

#include "backends/cuda/lowering.h"
#include "backends/cuda/nccl.h"
#include "graph/split_points.h"

namespace sluice::cuda {
namespace {

// Up to this many rows, a second collective costs more than sending every term to every rank.
constexpr int kFewRows = 16;
constexpr int kSumThreads = 256;

// Otherwise each rank sums its share of the rows, and then the sums are gathered.
bool gathers_terms(int ranks, int rows) { return ranks == 2 || rows <= kFewRows; }

// The value in a buffer of its own, with the stride of `width` columns, which all ranks must agree on.
View with_stride_of(Lowering& lowering, const View& value, int columns, int width) {
  const View dense = lowering.rows(width, value.dtype);
  if (value.offset == 0 && value.buffer->stride == dense.buffer->stride) return value;
  lowering.add_row_op({{RowOp::Kind::kCopy, columns}, {value}, dense});
  return dense;
}

RowOp sum_of(int width, int terms, size_t term_bytes, bool rounds) {
  RowOp sum{RowOp::Kind::kSumRanks, width};
  sum.sum_ranks = {static_cast<int64_t>(term_bytes), terms, rounds};
  return sum;
}

}  // namespace

// The terms are added in the ranks' order, and rounded alike on both paths, so a row's bits do not depend on
// the rest of the step. The last sum joins the launch of the residual add and the norm that follow.
void lower_all_reduce(Lowering& lowering, int index) {
  const int ranks = lowering.part().ranks;
  if (ranks == 1) lowering.refuse();
  const int width = lowering.node(index).width;
  const Dtype dtype = lowering.term_dtype(index);
  const View own =
      with_stride_of(lowering, lowering.input(lowering.node(index).inputs[0], dtype), width, width);
  const size_t stride = own.buffer->stride;
  const int padded_rows = round_up(std::max(1, lowering.max_rows()), ranks);
  own.buffer->bytes = stride * padded_rows;
  const View terms = lowering.rows(width, dtype);
  terms.buffer->bytes = stride * (ranks == 2 ? ranks * padded_rows : std::max(ranks * kFewRows, padded_rows));

  lowering.add_stage({own, terms}, [=, rows = lowering.row_list()](const Launch& launch) {
    if (launch.communicator == nullptr) return;
    const Rows from = launch.rows_of(own);
    const Rows to = launch.rows_of(terms);
    int share = launch.rows;
    if (!gathers_terms(ranks, launch.rows)) {
      static const Kernel kernel{"rowwise", "rowwise"};
      share = ceil_div(launch.rows, ranks);
      launch.communicator->all_to_all(*launch.stream, to.data, from.data, share * stride);
      RowwiseParams params{launch.list<Row>(rows), 1, {sum_of(width, ranks, share * stride, false)}};
      params.ops[0].inputs[0] = {to};
      params.ops[0].output = {from};
      launch.run({kernel, {share, 1, 1}, kSumThreads, 0, &params});
    }
    launch.communicator->all_gather(*launch.stream, to.data, from.data, share * stride);
  });

  const bool rounds = ranks > 2 && dtype == Dtype::kBF16;
  lowering.add_row_op(
      {sum_of(width, 1, 0, rounds), {terms}, lowering.output(index), [=](const Launch& launch, RowOp& op) {
         op.sum_ranks.terms = gathers_terms(ranks, launch.rows) ? ranks : 1;
         op.sum_ranks.stride = static_cast<int64_t>(launch.rows * stride);
       }});
}

Program::Output gather_logits(Lowering& lowering, const Program::Output& shard) {
  const ModelPart& part = lowering.part();
  int widest = 0;
  for (int rank = 0; rank < part.ranks; ++rank)
    widest = std::max(widest, output_shard(part.vocab_size, rank, part.ranks).count);
  const View own = with_stride_of(lowering, shard.view, shard.width, widest);
  const size_t stride = own.buffer->stride;
  const View shards = part.rank == 0 ? lowering.rows(widest, Dtype::kF32, part.ranks) : View{};
  lowering.add_stage({own, shards}, [=](const Launch& launch) {
    if (launch.communicator == nullptr) return;
    launch.communicator->gather(*launch.stream, launch.rows_of(shards).data, launch.rows_of(own).data,
                                launch.rows * stride);
  });
  if (part.rank != 0) return shard;

  const View logits = lowering.rows(part.vocab_size, Dtype::kF32);
  for (int rank = 0; rank < part.ranks; ++rank) {
    const auto [first, count] = output_shard(part.vocab_size, rank, part.ranks);
    lowering.add_row_op(
        {{RowOp::Kind::kCopy, count},
         {shards},
         {logits.buffer, first * bytes_of(Dtype::kF32)},
         [=](const Launch& launch, RowOp& op) { op.inputs[0].rows.data += stride * launch.rows * rank; }});
  }
  return {logits, part.vocab_size};
}

}  // namespace sluice::cuda
