// KvWrite, Attention and MaskedAttention.
#include <algorithm>

#include "backends/cuda/lowering.h"
#include "backends/cuda/stages/attention_plan.h"

namespace sluice::cuda {
namespace {

constexpr size_t kMaxPartialBytes = size_t{64} << 20;
constexpr int kShortSplitsWithoutWindow = 32;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMergeBlocksPerMultiprocessor = 8;

AttentionShape kernel_shape(const Lowering& lowering, const KvLayer& layer) {
  for (const AttentionShape& shape : kAttentionShapes) {
    if (layer.key_dim <= shape.key_dim && layer.value_dim <= shape.value_dim &&
        (layer.value_row_bytes == 0 || !shape.values_in_keys))
      return shape;
  }
  lowering.refuse("keys of " + std::to_string(layer.key_dim) + " and values of " +
                  std::to_string(layer.value_dim));
}

AttentionPlan plan_of(const Lowering& lowering, const Node& node, const op::Attention& attention,
                      const AttentionShape& shape) {
  const KvCache& cache = lowering.graph.caches()[attention.cache];
  AttentionPlan plan{.space = lowering.space(),
                     .cache = cache,
                     .pool = lowering.cache().layers[attention.cache].group,
                     .group = node.inputs[0].width / cache.head_dim / cache.heads,
                     .tile_queries = shape.queries(),
                     .prefill_tile_queries = shape.for_prefill().queries(),
                     .splits = {cache.window == 0 ? kShortSplitsWithoutWindow : INT_MAX / KvSplits::kShort},
                     .multiprocessors = lowering.multiprocessors()};
  if (const auto* masked = std::get_if<op::MaskedAttention>(&node.op)) {
    plan.mask = masked->mask;
    plan.radius = masked->radius;
    if (plan.mask == op::MaskedAttention::AttentionMask::kCrossAttention && cache.window != 0)
      lowering.refuse("a window over an encoder's rows");
  }
  const size_t splits = plan.splits.index_of(std::max(0, lowering.limits.max_context - 1)) + 1;
  plan.max_partial_rows =
      static_cast<int>(std::min(splits == 1 ? 0 : splits * lowering.max_rows() * plan.group,
                                kMaxPartialBytes / (sizeof(float) * cache.heads * shape.partial_floats())));
  return plan;
}

}  // namespace

void lower_kv_write(Lowering& lowering, int index) {
  const Node& node = lowering.node(index);
  const CachePlan::Layer layer = lowering.cache_layer(std::get<op::KvWrite>(node.op).cache);
  const ListId pages = lowering.device().lists.add(
      "pages " + std::to_string(lowering.space()) + " " + std::to_string(layer.group), 1,
      [space = lowering.space(), pool = layer.group](const StepRows& rows, ListId list, StepLists& lists) {
        std::vector<int> of_rows;
        of_rows.reserve(rows.of[space].size());
        for (const StepRow& row : rows.of[space])
          of_rows.push_back(row.sequence->block_tables[pool][row.position / kPageTokens]);
        lists.write(list, of_rows);
      });
  const KvLayer& shape = layer.shape;
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    const bool is_values = input == 1;
    RowOp write{RowOp::Kind::kKvWrite, node.inputs[input].width};
    write.kv_write = {.page_bytes = shape.page_bytes,
                      .head_bytes = shape.head_bytes(),
                      .row_bytes = is_values ? shape.value_row_bytes : shape.key_row_bytes,
                      .dim = is_values ? shape.value_dim : shape.key_dim,
                      .compress_ratio = shape.compress_ratio,
                      .fp8 = shape.fp8};
    const size_t offset = layer.offset + (is_values ? shape.page_entries * shape.key_row_bytes : 0);
    lowering.add_row_op({write,
                         {lowering.input(node.inputs[input])},
                         {},
                         [=, pool = layer.group](const Launch& launch, RowOp& op) {
                           op.kv_write.data = pointer<char>(launch.memory.pools[pool] + offset);
                           op.kv_write.pages = launch.list<int>(pages).header;
                         }});
  }
}

void lower_attention(Lowering& lowering, int index) {
  const Node& node = lowering.node(index);
  const auto* masked = std::get_if<op::MaskedAttention>(&node.op);
  const op::Attention& attention = masked != nullptr ? masked->attention : std::get<op::Attention>(node.op);
  if (!(attention.scale > 0)) lowering.refuse("a scale that is not positive");
  const CachePlan::Layer layer = lowering.cache_layer(attention.cache);
  if (layer.shape.compress_ratio != 1) lowering.refuse("a compressed cache");
  const AttentionShape shape = kernel_shape(lowering, layer.shape);
  const AttentionPlan plan = plan_of(lowering, node, attention, shape);
  const ListId lists = lowering.device().lists.add(plan.key(), AttentionPlan::kLists,
                                                   std::bind_front(&AttentionPlan::write, plan));

  const std::string module = "attention_" + std::to_string(shape.key_dim);
  const char* dtype = layer.shape.fp8 ? "_fp8" : "_f16";
  const Kernel kernel{module, module + dtype};
  const Kernel prefill_kernel{module, module + "_prefill" + dtype};
  const size_t partial_bytes = shape.partial_floats() * sizeof(float);
  const int blocks = kBlocksPerMultiprocessor * plan.multiprocessors;
  const View queries = lowering.input(node.inputs[0]);
  const View output = lowering.output(index);
  const View partials = lowering.scratch(partial_bytes * plan.max_partial_rows * layer.shape.heads);
  const View totals = lowering.scratch(partial_bytes * blocks * plan.prefill_tile_queries);
  const Constant sinks = lowering.device().weights.add(attention.sinks);
  const std::vector<float> biases = masked != nullptr ? masked->position_bias : std::vector<float>();
  if (!biases.empty() && shape.key_dim > kMaxBiasedKeyDim)
    lowering.refuse("a position bias on heads of " + std::to_string(layer.shape.key_dim));
  const Constant position_bias = lowering.device().weights.add(biases);
  const int bias_reach = static_cast<int>(biases.size()) / (plan.group * layer.shape.heads) / 2;
  const ListId rows = lowering.row_list();
  lowering.add_stage(
      {queries, output, partials, totals},
      [=, scale = attention.scale, soft_cap = attention.soft_cap](const Launch& launch) {
        AttentionParams params{.cache = layer.at(launch.memory.pools),
                               .queries = launch.rows_of(queries),
                               .output = launch.rows_of(output),
                               .group = plan.group,
                               .scale = scale,
                               .soft_cap = soft_cap,
                               .sinks = launch.constant(sinks),
                               .position_bias = launch.constant(position_bias),
                               .bias_reach = bias_reach,
                               .rows = launch.list<Row>(rows),
                               .splits = plan.splits,
                               .ranges = launch.list<KvRange>(lists + AttentionPlan::kRanges),
                               .pages = launch.list<int>(lists + AttentionPlan::kPages),
                               .merges = launch.list<AttentionMerge>(lists + AttentionPlan::kMerges),
                               .partial_floats = shape.partial_floats(),
                               .partials = launch.scratch<float>(partials),
                               .totals = launch.scratch<float>(totals)};

        const int heads = layer.shape.heads;
        const auto run = [&](const Kernel& chosen, const AttentionShape& tile, ListId work) {
          const int grid =
              launch.bounds.is_exact ? std::min(launch.lists.size(work) * heads, blocks) : blocks;
          params.work = launch.list<AttentionWork>(work);
          if (grid > 0) launch.run({chosen, {grid, 1, 1}, kAttentionThreads, tile.shared_bytes(), &params});
        };
        if (launch.bounds.has_long_chunks && plan.prefill_tile_queries > plan.tile_queries)
          run(prefill_kernel, shape.for_prefill(), lists + AttentionPlan::kPrefillWork);
        run(kernel, shape, lists + AttentionPlan::kWork);

        static const Kernel merge{"attention_merge", "attention_merge"};
        const int merges = launch.bounds.is_exact ? launch.lists.size(lists + AttentionPlan::kMerges)
                                                  : std::min(launch.rows * plan.group, plan.max_partial_rows);
        const int merge_blocks = std::min(merges * heads * ceil_div(layer.shape.value_dim, kAttentionThreads),
                                          kMergeBlocksPerMultiprocessor * plan.multiprocessors);
        if (merge_blocks > 0) launch.run({merge, {merge_blocks, 1, 1}, kAttentionThreads, 0, &params});
      });
}

}  // namespace sluice::cuda
