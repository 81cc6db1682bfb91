// Each op against the interpreter. Most widths are odd, and the others reach the kernels' vector paths.
#include <gmock/gmock.h>

#include <cmath>

#include "cuda/backend/fixture.h"

namespace sluice::test {
namespace {

using enum Activation;

class Ops : public OnCuda {
 protected:
  void attend(const KvCache& shape, int heads, op::Attention attention = {}) {
    attention.cache = graph_.add_cache(shape);
    const KvCache& cache = graph_.caches().back();
    std::vector<Value> entries = {input(cache.heads * cache.head_dim)};
    if (cache.values == KvCache::Values::kSeparate) entries.push_back(input(cache.heads * cache.value_dim));
    graph_.add(op::KvWrite{attention.cache}, entries);
    attention.scale *= 1 / std::sqrt(static_cast<float>(shape.head_dim));
    graph_.add(attention, {input(heads * shape.head_dim)});
  }

  op::Experts experts(int count, int inner, int width, bool gated = true) {
    op::Experts moe;
    for (int i = 0; i < count; ++i) {
      moe.experts.push_back({gated ? projection(inner, width) : Projection{}, projection(inner, width),
                             projection(width, inner)});
    }
    return moe;
  }
};

// Queries and the softmax's weights are rounded to f16.
constexpr double kAttentionBound = 4e-3;
// Dtype::kSplit keeps 16 bits of each factor.
constexpr double kGemmBound = 2e-4;

TEST_F(Ops, EmbedScaleAddAndColumns) {
  const Value positions = graph_.add(op::Embed{weights(11, 37, {Encoding::Codes::kBF16}), true});
  graph_.add(op::Columns{{36, 0, 5, 5}}, {graph_.add(op::Add{}, {input(37, 3), positions})});
  EXPECT_LT(error(), 2e-6);
}

TEST_F(Ops, AffineClampAndPositionScale) {
  const Value x =
      graph_.add(op::Affine{normal(37), {}}, {graph_.add(op::Affine{{}, normal(37)}, {input(37)})});
  graph_.add(op::PositionScale{0.3F, 3, 1}, {graph_.add(op::Clamp{-0.5F, 1}, {x})});
  EXPECT_LT(error(), 2e-6);
}

TEST_F(Ops, ConcatSumAndMixStreams) {
  const Value joined = graph_.add(op::Concat{3}, {input(15), input(3), input(18)});
  graph_.add(op::MixStreams{2}, {input(6), graph_.add(op::Sum{2, 3}, {joined})});
  EXPECT_LT(error(), 5e-6);
}

TEST_F(Ops, Norm) {
  for (const auto& [run, width] : {std::pair{37, 111}, {37, 37}, {64, 640}, {1200, 1200}}) {
    for (const bool centre : {false, true}) {
      graph_.add(op::Norm{run, 0.1F, normal(run), normal(centre ? run : 0), centre}, {input(width, 4)});
      EXPECT_LT(error(3), 3e-6) << run << " of " << width;
    }
  }
}

TEST_F(Ops, Rope) {
  for (const auto& [pairs, rope] : {std::pair{21, op::Rope{42, 21}},
                                    {5, {42, 21}},
                                    {8, {48, 24}},
                                    {4, {48, 4, 40}},
                                    {5, {42, 5, 7, true}}}) {
    graph_.add(rope, {input(3 * rope.head_dim), graph_.add(op::RopeCosSin{normal(pairs), 1.3F, 1000000})});
    EXPECT_LT(error(), 4e-6) << pairs << " pairs at " << rope.pair_distance;
  }
}

TEST_F(Ops, ActivationsNearZeroAndFarFromIt) {
  for (const Activation activation :
       {kSilu, kGeluTanh, kGeluErf, kRelu, kSigmoid, kTanh, kRelu2, kSoftplus, kIdentity, kSignedSqrt}) {
    for (const float deviation : {2.0F, 256.0F}) {
      const Value alone = graph_.add(op::Activate{activation}, {input(37, deviation)});
      graph_.add(op::Concat{}, {alone, graph_.add(op::Glu{{activation}}, {input(37, deviation), input(37)})});
      EXPECT_LT(error(4), 3e-6 * deviation * (activation == kRelu2 ? deviation : 1))
          << static_cast<int>(activation);
    }
  }
}

TEST_F(Ops, GluWithALimitOrFewerGates) {
  for (const Gating::Form form :
       {Gating::Form::kGptOss, Gating::Form::kClampBefore, Gating::Form::kClampAfter}) {
    graph_.add(op::Glu{{kSilu, 2, form}}, {input(37, 4), input(37, 4)});
    EXPECT_LT(error(), 5e-6);
  }
  for (const int gates : {1, 7}) {
    graph_.add(op::Glu{{kSigmoid}}, {input(gates), input(301)});
    EXPECT_LT(error(), 2e-6);
  }
}

TEST_F(Ops, ASoftCapOnRowsThatSeveralBlocksShare) {
  graph_.add(op::Scale{3}, {graph_.add(op::Activate{kTanh}, {input(17001, 0.5F)})});
  EXPECT_LT(error(3, 2), 2e-6);
}

TEST_F(Ops, MoreRowOpsThanOneLaunchHolds) {
  const Value first = input(4001);
  Value x = first;
  for (int i = 0; i < 15; ++i) x = graph_.add(op::Add{}, {graph_.add(op::Norm{4001, 1e-5F}, {x}), first});
  EXPECT_LT(error(2, 2), 1e-5);
}

TEST_F(Ops, AttentionOfEveryShape) {
  for (const int head_dim : {7, 64, 80, 128, 256, 512}) {
    for (const auto& [group, chunk_rows] : {std::pair{1, 70}, {7, 23}}) {
      precision_.fp8_cache = group == 7 && head_dim != 80;
      attend({head_dim < 256 ? 2 : 1, head_dim}, (head_dim < 256 ? 2 : 1) * group);
      EXPECT_LT(error(70, chunk_rows), kAttentionBound) << head_dim << ' ' << group;
    }
  }
}

TEST_F(Ops, PrefillsAttentionTileHasTheBitsOfDecodes) {
  for (const auto& [head_dim, fp8] : {std::pair{64, true}, {128, false}}) {
    graph_ = {};
    precision_.fp8_cache = fp8;
    attend({1, head_dim, 270}, 3, {.sinks = normal(3)});
    const std::vector<Token> sequence = tokens(300, kVocabulary);
    Harness runs = harness({sequence, sequence});
    EXPECT_LT(largest_difference(runs.run(0, 300), interpret(graph_, sequence, fp8)), kAttentionBound);
    EXPECT_EQ(largest_difference(runs.run(1, 37), runs.logits(0)), 0) << head_dim;
  }
}

TEST_F(Ops, AttentionWithAWindowAndSinks) {
  for (const int window : {1, 33, 100}) {
    attend({1, 16, window}, 2, {.sinks = normal(2, 2)});
    EXPECT_LT(error(300, 97), kAttentionBound) << window;
  }
}

TEST_F(Ops, AttentionInChunksOrWithASoftCap) {
  attend({.heads = 1, .head_dim = 16, .window = 40, .chunked = true}, 2);
  EXPECT_LT(error(110, 37), kAttentionBound);
  attend({1, 16}, 2, {.scale = 3, .soft_cap = 2});
  EXPECT_LT(error(70, 37), kAttentionBound);
}

TEST_F(Ops, AttentionWithOtherValuesThanKeys) {
  using enum KvCache::Values;
  for (const KvCache& cache : {KvCache{.heads = 2, .head_dim = 192, .value_dim = 128},
                               KvCache{.heads = 1, .head_dim = 40, .value_dim = 24, .values = kInKeys},
                               KvCache{.heads = 1, .head_dim = 576, .value_dim = 512, .values = kInKeys}}) {
    attend(cache, 4);
    EXPECT_LT(error(40, 19), kAttentionBound) << cache.head_dim;
  }
}

TEST_F(Ops, AttentionOverSeveralSplits) {
  for (const int chunk_rows : {50, 1100}) {
    attend({1, 8}, 1, {.scale = 3, .sinks = {1}});
    EXPECT_LT(error(1100, chunk_rows), 2 * kAttentionBound);
  }
}

TEST_F(Ops, ValuesTooLargeForTheCacheSaturate) {
  for (const bool fp8 : {false, true}) {
    precision_.fp8_cache = fp8;
    const int cache = graph_.add_cache({1, 16, 1});
    graph_.add(op::KvWrite{cache}, {input(16), input(16, fp8 ? 512 : 0x1p17F)});
    graph_.add(op::Attention{cache}, {input(16)});
    EXPECT_LT(error(), 0.1);
  }
}

TEST_F(Ops, AttentionWithAPositionBias) {
  const int cache = graph_.add_cache({1, 16});
  graph_.add(op::KvWrite{cache}, {input(16), input(16)});
  graph_.add(op::MaskedAttention{.attention = {cache, 0.25F}, .position_bias = normal(3 * 11)}, {input(48)});
  EXPECT_LT(error(70, 37), kAttentionBound);
}

// The interpreter keeps such caches in f32 unless they are fp8, and rounding would change the indexer's
// choice.
TEST_F(Ops, IndexerAndSparseAttention) {
  using enum KvCache::Values;
  precision_.fp8_cache = true;
  for (const int ratio : {1, 3, 40}) {
    const int keys = graph_.add_cache({.heads = 1, .head_dim = 9, .values = kNone, .compress_ratio = ratio});
    graph_.add(op::KvWrite{keys}, {input(9)});
    const Value chosen = graph_.add(op::Indexer{keys, 5}, {input(27), input(3)});
    const int blocks = graph_.add_cache({2, 10});
    graph_.add(op::KvWrite{blocks}, {input(20), input(20)});
    const Value by_blocks =
        graph_.add(op::SparseAttention{{blocks, 0.3F, {}, 2}, ratio}, {input(40), chosen});

    const int recent =
        graph_.add_cache({.heads = 1, .head_dim = 40, .window = 7, .value_dim = 33, .values = kInKeys});
    const int pooled = graph_.add_cache(
        {.heads = 1, .head_dim = 40, .value_dim = 33, .values = kInKeys, .compress_ratio = ratio});
    graph_.add(op::KvWrite{recent}, {input(40)});
    graph_.add(op::KvWrite{pooled}, {input(40)});
    const op::SparseAttention with_window{{pooled, 0.2F, normal(2)}, 1, recent};
    graph_.add(op::Concat{}, {chosen, by_blocks, graph_.add(with_window, {input(80), chosen}),
                              graph_.add(with_window, {input(80)})});
    EXPECT_LT(error(85, 42), 1e-5) << ratio;
  }
}

TEST_F(Ops, CompressAndSinkhorn) {
  const Value mean = graph_.add(op::Compress{3, 70}, {input(70)});
  const Value weighted = graph_.add(op::Compress{4, 5, true, normal(40)}, {input(10), input(10)});
  graph_.add(op::Concat{}, {mean, weighted, graph_.add(op::Sinkhorn{6, 4, 1e-3F}, {input(36, 2)})});
  EXPECT_LT(error(23, 5), 3e-6);
}

TEST_F(Ops, NgramEmbed) {
  for (const bool float32 : {false, true}) {
    precision_.float32 = float32;
    const Encoding bf16{Encoding::Codes::kBF16};
    graph_.add(op::NgramEmbed{{weights(21, 5, bf16), weights(19, 5, bf16)},
                              {1000003, 998244353, 77777777777},
                              2,
                              {7, 11, 5, 17},
                              {0, 7, 18, 23},
                              3});
    EXPECT_EQ(error(150, float32 ? 1 : 40), 0);
  }
}

TEST_F(Ops, CausalConv) {
  for (const int chunk_rows : {1, 2, 70}) {
    graph_.add(op::CausalConv{4, normal(4 * 131)}, {input(131)});
    EXPECT_LT(error(chunk_rows * 2 + 5, chunk_rows), 5e-6) << chunk_rows;
  }
  graph_.add(op::CausalConv{3, normal(3 * 9), normal(9), kIdentity, 3}, {input(9)});
  EXPECT_LT(error(20, 4), 5e-6);
}

TEST_F(Ops, GatedDelta) {
  for (const auto& [key_dim, value_dim] : {std::pair{13, 10}, {128, 16}, {132, 3}}) {
    graph_.add(op::GatedDelta{2, 4, key_dim, value_dim, {0.01F, 0.3F, 1, 9}, normal(4)},
               {input(2 * 2 * key_dim + 4 * value_dim), input(4, 16), input(4)});
    EXPECT_LT(error(20, 11), 3e-6) << key_dim;
  }
  graph_.add(op::GatedDelta{2, 2, 10, 9, {0.3F, 1}, normal(20), true}, {input(58), input(20), input(2)});
  EXPECT_LT(error(20, 11), 3e-6);
}

TEST_F(Ops, GatedDeltaInChunksHasTheSameBitsHoweverItIsStepped) {
  precision_.float32 = false;
  const auto exact = [&](int width) {
    const std::vector<float> values = normal(kVocabulary * width);
    return graph_.add(op::Embed{float_matrix(kVocabulary, width, values)});
  };
  for (const auto& [key_dim, value_dim] : {std::pair{13, 10}, {128, 128}}) {
    graph_ = {};
    graph_.add(op::GatedDelta{2, 4, key_dim, value_dim, {0.001F, 0.05F, 1, 90}, normal(4)},
               {exact(2 * 2 * key_dim + 4 * value_dim), exact(4), exact(4)});
    const std::vector<Token> sequence = tokens(85, kVocabulary);
    Harness runs = harness({sequence, sequence});
    // The operands of its products are rounded to f16.
    EXPECT_LT(largest_difference(runs.run(0, 85), interpret(graph_, sequence)), 2e-3) << key_dim;
    for (const int chunk_rows : {1, 16, 23, 70})
      EXPECT_EQ(largest_difference(runs.run(1, chunk_rows), runs.logits(0)), 0)
          << key_dim << ' ' << chunk_rows;
  }
}

TEST_F(Ops, EveryStateRollsBackToAnyDraftPosition) {
  graph_ = every_recurrent_op(kVocabulary);
  for (const bool float32 : {true, false}) {
    precision_.float32 = float32;
    expect_exact_rollback([&](auto sequences) { return harness(std::move(sequences)); });
  }
}

TEST_F(Ops, SelectiveScan) {
  graph_.add(op::SelectiveScan{4, 5, 2, 9, {0.01F, 0.3F, 1, 9}, normal(4), normal(4), 0.1F, 1.5F},
             {input(20 + 2 * 18), input(4)});
  EXPECT_LT(error(20, 11), 3e-5);
}

TEST_F(Ops, TopKRouter) {
  using enum op::TopKRouter::Scoring;
  for (const op::TopKRouter& router : {op::TopKRouter{3, true, normal(72)}, op::TopKRouter{35, false},
                                       op::TopKRouter{3, false, {}, kSqrtSoftplus},
                                       op::TopKRouter{5, true, {}, kSigmoid, normal(72, 0.2F), 8, 3}}) {
    graph_.add(router, {input(72)});
    EXPECT_LT(error(), 1e-6) << router.top_k;
  }
  graph_.add(op::TopKRouter{3}, {input(9, 0)});
  EXPECT_LT(error(), 1e-6);
  const MatrixPtr given =
      matrix_of(kVocabulary, 2, [](int token, int rank) { return (token + 4 * rank) % 9; });
  graph_.add(op::TopKRouter{2}, {input(9), graph_.add(op::Embed{given})});
  EXPECT_LT(error(), 1e-6);
}

TEST_F(Ops, Experts) {
  for (const auto& [count, chunk_rows] : {std::pair{40, 14}, {6, 70}, {3, 150}}) {
    op::Experts moe = experts(count, 21, 37);
    moe.gating.limit = 1.5F;
    graph_.add(moe, {input(37), graph_.add(op::TopKRouter{2}, {input(count)})});
    EXPECT_LT(error(chunk_rows + 1, chunk_rows), kGemmBound) << count;
  }
}

TEST_F(Ops, ExpertsWithoutAGateOrWeightedAtTheirInput) {
  op::Experts ungated = experts(4, 9, 37, false);
  ungated.gating.activation = kRelu2;
  graph_.add(ungated, {input(37), graph_.add(op::TopKRouter{2}, {input(4)})});
  EXPECT_LT(error(), 4 * kGemmBound);

  op::Experts weighted = experts(4, 9, 37);
  weighted.weight_on_input = true;
  for (auto& [gate, up, down] : weighted.experts) gate.bias = up.bias = down.bias = {};
  graph_.add(weighted, {input(37), graph_.add(op::TopKRouter{2}, {input(4)})});
  EXPECT_LT(error(), kGemmBound);
}

TEST_F(Ops, GroupedLinear) {
  for (const auto& [outputs, inputs] : {std::pair{16, 24}, {7, 13}}) {
    graph_.add(op::GroupedLinear{{projection(outputs, inputs), projection(outputs, inputs),
                                  projection(outputs, inputs)}},
               {input(3 * inputs)});
    EXPECT_LT(error(21, 18), kGemmBound) << outputs;
  }
}

TEST_F(Ops, FusedProjections) {
  const Value x = input(37);
  const auto linear = [&](Value from, int outputs) {
    return graph_.add(op::Linear{projection(outputs, from.width)}, {from});
  };
  const std::vector<Value> parts = {linear(x, 21), linear(x, 5)};
  const Value up = linear(x, 19);
  const Value gated = graph_.add(op::Glu{}, {linear(x, 19), up});
  const Value activated = graph_.add(op::Activate{kGeluErf}, {linear(gated, 70)});
  graph_.add(op::Concat{}, {parts[0], parts[1], linear(activated, 3)});
  EXPECT_LT(error(), 2 * kGemmBound);
}

TEST_F(Ops, WhatHasNoKernelIsRefusedByName) {
  const auto expect_refusal = [&](const char* words) {
    EXPECT_THAT([&] { backend()->profile(graph_, {1, 1, 1, 1}); },
                testing::ThrowsMessage<Unsupported>(testing::HasSubstr(words)));
    graph_ = {};
  };
  graph_.add(op::AllReduce{}, {input(4)});
  expect_refusal("AllReduce op");
  attend({1, 640}, 1);
  expect_refusal("Attention op with keys of 640");
  const int cache = graph_.add_cache({1, 80});
  graph_.add(op::KvWrite{cache}, {input(80), input(80)});
  graph_.add(op::MaskedAttention{.attention = {cache}, .position_bias = normal(3)}, {input(80)});
  expect_refusal("a position bias on heads of 80");
}

}  // namespace
}  // namespace sluice::test
