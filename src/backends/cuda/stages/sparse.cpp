// Indexer, SparseAttention and Compress.
#include "backends/cuda/kernels/sparse.h"

#include <algorithm>

#include "backends/cuda/stages/sequences.h"

namespace sluice::cuda {
namespace {

// A cache, with the lists by which a row finds its entries.
class Entries {
 public:
  Entries() = default;
  Entries(Lowering& lowering, int cache)
      : layer_(lowering.cache_layer(cache)),
        lists_(lowering.device().lists.add(
            "block tables " + std::to_string(lowering.space()) + " " + std::to_string(layer_.group), 2,
            std::bind_front(write, lowering.space(), layer_.group, lowering.graph.caches()[cache].window,
                            lowering.limits.max_context))) {}

  const KvLayer& shape() const { return layer_.shape; }

  PagedEntries at(const Launch& launch) const {
    return {layer_.at(launch.memory.pools), launch.list<int>(lists_), launch.list<int>(lists_ + 1)};
  }

 private:
  static void write(RowSpace space, int pool, int window, int max_context, const StepRows& step, ListId list,
                    StepLists& lists) {
    const std::vector<StepRow>& rows = step.of[space];
    std::vector<int> starts;
    std::vector<int> pages;
    step.for_each_sequence(space, [&](int first, int end) {
      // The indexer has room for the scores of that many entries.
      if (rows[end - 1].position >= max_context)
        throw std::out_of_range("position " + std::to_string(rows[end - 1].position) +
                                " is beyond the context");
      const std::vector<BlockId>& table = rows[first].sequence->block_tables[pool];
      const int skipped = window == 0 ? 0 : std::max(0, rows[first].position + 1 - window) / kPageTokens;
      starts.resize(end, static_cast<int>(pages.size()) - skipped);
      pages.insert(pages.end(), table.begin() + skipped,
                   table.begin() + rows[end - 1].position / kPageTokens + 1);
    });
    lists.write(list, starts);
    lists.write(list + 1, pages);
  }

  CachePlan::Layer layer_;
  ListId lists_ = 0;
};

View second_input(Lowering& lowering, const Node& node) {
  return node.inputs.size() > 1 ? lowering.input(node.inputs[1]) : View{};
}

void lower_indexer(Lowering& lowering, int index, const op::Indexer& indexer) {
  const Node& node = lowering.node(index);
  const Entries keys(lowering, indexer.cache);
  const int blocks = std::min(lowering.max_rows(), 2 * lowering.multiprocessors());
  const int max_entries = lowering.limits.max_context / keys.shape().compress_ratio;
  const View queries = lowering.input(node.inputs[0]);
  const View weights = second_input(lowering, node);
  const View output = lowering.output(index);
  const View scores = lowering.scratch(sizeof(float) * blocks * max_entries);
  lowering.add_stage(
      {queries, weights, output, scores},
      [=, rows = lowering.row_list(), top_k = indexer.top_k, first_entry = indexer.first_entry,
       heads = node.inputs[0].width / keys.shape().key_dim](const Launch& launch) {
        static const Kernel kernel{"sparse", "indexer"};
        const IndexerParams params{launch.list<Row>(rows),
                                   keys.at(launch),
                                   launch.rows_of(queries),
                                   launch.rows_of(weights),
                                   launch.rows_of(output),
                                   heads,
                                   top_k,
                                   max_entries,
                                   launch.scratch<float>(scores),
                                   first_entry};
        launch.run({kernel, {std::min(blocks, launch.rows), 1, 1}, kIndexerThreads, 0, &params});
      });
}

void lower_sparse_attention(Lowering& lowering, int index, const op::SparseAttention& sparse) {
  const Node& node = lowering.node(index);
  const Entries chosen(lowering, sparse.attention.cache);
  const Entries recent = sparse.window_cache ? Entries(lowering, *sparse.window_cache) : chosen;
  if (chosen.shape().value_dim > kMaxSparseValueDim)
    lowering.refuse("values of " + std::to_string(chosen.shape().value_dim));
  const int heads = node.width / chosen.shape().value_dim;
  const SparseAttentionParams shape{
      .window = sparse.window_cache ? lowering.graph.caches()[*sparse.window_cache].window : 0,
      .index_count = node.inputs.size() > 1 ? node.inputs[1].width : 0,
      .block_size = sparse.block_size,
      .group = heads / chosen.shape().heads,
      .scale = sparse.attention.scale,
      .soft_cap = sparse.attention.soft_cap};
  const Constant sinks = lowering.device().weights.add(sparse.attention.sinks);
  const View queries = lowering.input(node.inputs[0]);
  const View indices = second_input(lowering, node);
  const View output = lowering.output(index);
  lowering.add_stage({queries, indices, output}, [=, rows = lowering.row_list()](const Launch& launch) {
    static const Kernel kernel{"sparse", "sparse_attention"};
    SparseAttentionParams params = shape;
    params.rows = launch.list<Row>(rows);
    params.chosen = chosen.at(launch);
    params.recent = recent.at(launch);
    params.queries = launch.rows_of(queries);
    params.indices = launch.rows_of(indices);
    params.output = launch.rows_of(output);
    params.sinks = launch.constant(sinks);
    launch.run({kernel, {launch.rows, heads, 1}, kSparseThreads, 0, &params});
  });
}

void lower_compress(Lowering& lowering, int index, const op::Compress& compress) {
  const Node& node = lowering.node(index);
  const Constant bias = lowering.device().weights.add(compress.position_bias);
  const View input = lowering.input(node.inputs[0]);
  const View scores = second_input(lowering, node);
  const View output = lowering.output(index);
  add_recurrent_stage(
      lowering, index, {{input, scores}, output},
      [=, sequences = Sequences(lowering, index), ratio = compress.ratio, width = compress.width,
       overlap = compress.overlap](const Launch& launch, const RecurrentOperands& operands) {
        static const Kernel kernel{"sparse", "compress"};
        const CompressParams params{sequences.list(launch),
                                    sequences.state(launch),
                                    launch.rows_of(operands.inputs[0]),
                                    launch.rows_of(operands.inputs[1]),
                                    launch.rows_of(operands.output),
                                    launch.constant(bias),
                                    ratio,
                                    width,
                                    overlap};
        launch.run({kernel,
                    {ceil_div(width, kCompressThreads), launch.bounds.sequences, 1},
                    kCompressThreads,
                    0,
                    &params});
      });
}

}  // namespace

void lower_sparse(Lowering& lowering, int index) {
  const Op& op = lowering.node(index).op;
  if (const auto* indexer = std::get_if<op::Indexer>(&op)) {
    lower_indexer(lowering, index, *indexer);
  } else if (const auto* sparse = std::get_if<op::SparseAttention>(&op)) {
    lower_sparse_attention(lowering, index, *sparse);
  } else {
    lower_compress(lowering, index, std::get<op::Compress>(op));
  }
}

}  // namespace sluice::cuda
