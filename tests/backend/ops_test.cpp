// Each op against the interpreter. Widths are odd on purpose, to reach the vectors' tails.
#include <cmath>

#include "backend/harness.h"

namespace sluice::test {
namespace {

constexpr int kVocabulary = 50;

class Ops : public OnEachInstructionSet {
 protected:
  Value input(int width, float deviation = 1) {
    return graph_.add(op::Scale{deviation}, {OnEachInstructionSet::input(graph_, kVocabulary, width)});
  }

  // Of the graph's last node, over a random sequence run in chunks.
  double error(int length = 11, int chunk_rows = 5, bool fp8_cache = false) {
    CpuOptions chosen = options(float32_);
    chosen.precision.fp8_cache = fp8_cache;
    const std::vector<Token> sequence = tokens(length, kVocabulary);
    const double difference = largest_difference(Harness(graph_, chosen, {sequence}).run(0, chunk_rows),
                                                 interpret(graph_, sequence, fp8_cache));
    graph_ = {};
    return difference;
  }

  void attend(const KvCache& shape, int heads, bool sinks = false, float deviation = 1) {
    const int cache = graph_.add_cache(shape);
    const int width = shape.heads * shape.head_dim;
    graph_.add(op::KvWrite{cache}, {input(width, deviation), input(width)});
    const float scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
    graph_.add(op::Attention{cache, scale, sinks ? normal(heads, 2) : std::vector<float>()},
               {input(heads * shape.head_dim)});
  }

  Graph graph_;
  bool float32_ = true;
};

TEST_P(Ops, EmbedScaleAddAndColumns) {
  const Value positions = graph_.add(op::Embed{weights(11, 37, {Encoding::Codes::kBF16}), true});
  graph_.add(op::Columns{{36, 0, 5, 5}}, {graph_.add(op::Add{}, {input(37, 3), positions})});
  EXPECT_LT(error(), 2e-6);
}

TEST_P(Ops, Norm) {
  graph_.add(op::Norm{37, 0.1F, normal(37)}, {input(111)});
  EXPECT_LT(error(), 3e-6);
  graph_.add(op::Norm{37, 1e-5F, normal(37), normal(37), true}, {input(37)});
  EXPECT_LT(error(), 3e-6);
  graph_.add(op::Norm{64, 1e-6F}, {input(128, 1000)});
  EXPECT_LT(error(), 3e-6);
}

TEST_P(Ops, RopeOverAllOrPartOfAHead) {
  for (const auto& [pairs, distance] : {std::pair{21, 21}, {5, 5}, {5, 21}}) {
    graph_.add(op::Rope{42, distance}, {input(126), graph_.add(op::RopeCosSin{normal(pairs), 1.3F})});
    EXPECT_LT(error(), 3e-6) << pairs << " pairs at " << distance;
  }
}

TEST_P(Ops, ActivationsNearZeroAndFarFromIt) {
  using enum Activation;
  for (const Activation activation :
       {kSilu, kGeluTanh, kGeluErf, kRelu, kSigmoid, kTanh, kSoftplus, kIdentity, kSignedSqrt}) {
    for (const float deviation : {2.0F, 256.0F}) {
      graph_.add(op::Activate{activation}, {input(37, deviation)});
      EXPECT_LT(error(), 1e-6 * deviation) << static_cast<int>(activation);
      graph_.add(op::Glu{{activation}}, {input(37, deviation), input(37)});
      EXPECT_LT(error(), 2e-6 * deviation) << static_cast<int>(activation);
    }
  }
}

TEST_P(Ops, GluWithALimitOrOneGate) {
  graph_.add(op::Glu{{.limit = 7}}, {input(37, 8), input(37, 8)});
  EXPECT_LT(error(), 2e-5);
  graph_.add(op::Glu{{Activation::kSigmoid}}, {input(1), input(301)});
  EXPECT_LT(error(), 2e-6);
}

TEST_P(Ops, GluWithClampsOrAGateForEachHead) {
  for (const Gating::Form form : {Gating::Form::kClampBefore, Gating::Form::kClampAfter}) {
    graph_.add(op::Glu{{Activation::kSilu, 1.5F, form}}, {input(37, 3), input(37, 3)});
    EXPECT_LT(error(), 2e-6);
  }
  for (const int run : {3, 300}) {
    graph_.add(op::Sum{1, 2}, {graph_.add(op::Glu{{Activation::kRelu2}}, {input(4), input(4 * run)})});
    EXPECT_LT(error(), 5e-6) << run;
  }
}

TEST_P(Ops, RopeOverTheEndOfAHeadAtShiftedPositions) {
  for (const bool interleaved : {false, true}) {
    graph_.add(op::Rope{42, 5, 32, interleaved}, {input(126), graph_.add(op::RopeCosSin{normal(5), 1, -3})});
    EXPECT_LT(error(), 3e-6) << interleaved;
  }
}

TEST_P(Ops, ConcatAffineAndPositionScale) {
  Value x = graph_.add(op::Concat{3}, {input(6), input(33), input(3)});
  x = graph_.add(op::Affine{normal(42), normal(42)}, {x});
  graph_.add(op::PositionScale{0.3F, 3, 1}, {graph_.add(op::Affine{{}, normal(42)}, {x})});
  EXPECT_LT(error(), 3e-6);
}

TEST_P(Ops, GroupedLinear) {
  const Encoding int8{.codes = Encoding::Codes::kUint8, .zero = 128, .group_size = 32};
  for (const bool float32 : {true, false}) {
    float32_ = float32;
    graph_.add(
        op::GroupedLinear{
            {{weights(21, 40, int8), normal(21)}, {weights(21, 40, int8)}, {weights(21, 40, int8)}}},
        {input(120)});
    EXPECT_LT(error(60, 45), float32 ? 3e-6 : 0.05);
  }
}

TEST_P(Ops, HyperConnections) {
  graph_.add(op::MixStreams{3}, {graph_.add(op::Sinkhorn{3, 2, 0.01F}, {input(9, 2)}), input(3 * 37)});
  EXPECT_LT(error(), 2e-6);
  graph_.add(op::MixStreams{1}, {input(4), graph_.add(op::MixStreams{3}, {input(3), input(3 * 37)})});
  EXPECT_LT(error(), 5e-6);
  graph_.add(op::Sum{3, 37}, {graph_.add(op::Sum{3, 2}, {input(6 * 37)})});
  EXPECT_LT(error(), 1e-5);
}

TEST_P(Ops, AttentionWithASoftCapChunksAndValuesOfAnotherSize) {
  for (const bool float32 : {true, false}) {
    float32_ = float32;
    for (const auto& [value_dim, chunk] : {std::pair{9, 24}, {70, 50}}) {
      const int cache = graph_.add_cache({2, 40, chunk, value_dim, true});
      graph_.add(op::KvWrite{cache}, {input(80), input(2 * value_dim)});
      graph_.add(op::Attention{cache, 0.3F, normal(4), 2}, {input(160)});
      EXPECT_LT(error(110, 37), float32 ? 5e-6 : 2e-3) << value_dim;
    }
  }
}

TEST_P(Ops, AttentionOverALatentCache) {
  const auto attend_to_latent = [&](int head_dim, int value_dim, int heads, int window) {
    const int cache = graph_.add_cache({1, head_dim, window, value_dim, false, KvCache::Values::kInKeys});
    graph_.add(op::KvWrite{cache}, {input(head_dim)});
    graph_.add(op::Attention{cache, 0.2F, normal(heads)}, {input(heads * head_dim)});
  };
  attend_to_latent(40, 23, 5, 0);
  EXPECT_LT(error(70, 37, true), 5e-6);
  for (const bool float32 : {true, false}) {
    float32_ = float32;
    attend_to_latent(40, 23, 36, 33);
    EXPECT_LT(error(70, 37), float32 ? 5e-6 : 2e-3);
    attend_to_latent(7, 7, 1, 0);
    EXPECT_LT(error(600, 100), float32 ? 5e-6 : 2e-3);
  }
}

// Whole numbers make the scores exact, ties included.
TEST_P(Ops, Indexer) {
  const auto choose = [&](int ratio, int top_k, bool has_weights, int first_entry = 0) {
    const auto whole = [&](int width, int most) {
      return graph_.add(op::Embed{matrix_of(kVocabulary, width, [&](int, int) {
        return static_cast<float>(random_() % (2 * most + 1)) - static_cast<float>(most);
      })});
    };
    const int cache = graph_.add_cache(
        {.heads = 1, .head_dim = 6, .values = KvCache::Values::kNone, .compress_ratio = ratio});
    graph_.add(op::KvWrite{cache}, {whole(6, 1)});
    has_weights ? graph_.add(op::Indexer{cache, top_k, first_entry}, {whole(18, 9), whole(3, 9)})
                : graph_.add(op::Indexer{cache, top_k}, {whole(18, 9)});
  };
  choose(1, 7, true);
  EXPECT_EQ(error(1100, 31), 0);
  choose(1, 7, true, 2);
  EXPECT_EQ(error(100, 31), 0);
  choose(3, 5, false);
  EXPECT_EQ(error(100, 37, true), 0);
}

TEST_P(Ops, SparseAttention) {
  const auto choose = [&](int ratio, int top_k) {
    const int cache = graph_.add_cache(
        {.heads = 1, .head_dim = 8, .values = KvCache::Values::kNone, .compress_ratio = ratio});
    graph_.add(op::KvWrite{cache}, {input(8)});
    return graph_.add(op::Indexer{cache, top_k}, {input(64), input(8)});
  };
  for (const int block_size : {1, 3}) {
    const int cache = graph_.add_cache({2, 20, 0, 11});
    graph_.add(op::KvWrite{cache}, {input(40), input(22)});
    graph_.add(op::SparseAttention{{cache, 0.3F}, block_size}, {input(80), choose(block_size, 13)});
    EXPECT_LT(error(100, 37), 5e-6) << block_size;
  }
  for (const int ratio : {4, 40}) {
    const int window = graph_.add_cache({1, 20, 9, 20, false, KvCache::Values::kInKeys});
    const int cache = graph_.add_cache({1, 20, 0, 20, false, KvCache::Values::kInKeys, ratio});
    graph_.add(op::KvWrite{window}, {input(20)});
    graph_.add(op::KvWrite{cache}, {input(20)});
    const op::SparseAttention sparse{{cache, 0.3F, normal(3)}, 1, window};
    ratio == 4 ? graph_.add(sparse, {input(60), choose(ratio, 6)}) : graph_.add(sparse, {input(60)});
    EXPECT_LT(error(130, 37), 5e-6) << ratio;
  }
}

TEST_P(Ops, AttentionOfEveryShape) {
  for (const int head_dim : {8, 40, 144}) {
    for (const int group : {1, 2, 3, 7}) {
      for (const int chunk_rows : {1, 70}) {
        attend({2, head_dim}, 2 * group);
        EXPECT_LT(error(70, chunk_rows), 5e-6) << head_dim << ' ' << group << ' ' << chunk_rows;
      }
    }
  }
}

TEST_P(Ops, AttentionWithAWindowAndSinks) {
  for (const int window : {1, 5, 32, 33}) {
    attend({1, 16, window}, 2, true);
    EXPECT_LT(error(110, 37), 5e-6) << window;
  }
}

TEST_P(Ops, AttentionOverSeveralPartitions) {
  attend({1, 8}, 1, true);
  EXPECT_LT(error(1200, 100), 5e-6);
  attend({1, 8, 100}, 1);
  EXPECT_LT(error(1200, 100), 5e-6);
}

TEST_P(Ops, AttentionWithScoresFarApart) {
  attend({1, 16}, 2, true, 64);
  EXPECT_LT(error(100, 30), 2e-4);
}

// Where the cache holds integers, they err by about as much as the interpreter's f16 does.
TEST_P(Ops, AttentionInTheDefaultFormat) {
  float32_ = false;
  for (const int head_dim : {7, 40, 144, 512}) {
    for (const int group : {1, 2, 7}) {
      for (const int window : {0, 1, 33}) {
        attend({2, head_dim, window}, 2 * group, window == 33);
        EXPECT_LT(error(70, group == 2 ? 1 : 37), 2e-3) << head_dim << ' ' << group << ' ' << window;
      }
    }
  }
  attend({1, 16}, 1, true);
  EXPECT_LT(error(1200, 100), 2e-3);
}

TEST_P(Ops, AttentionSumsNeverOverflow) {
  float32_ = false;
  for (const float size : {1e-25F, 1.0F, -1024.0F, 0x1p20F}) {
    const int cache = graph_.add_cache({1, 128});
    const Value same = graph_.add(op::Embed{matrix_of(kVocabulary, 128, [&](int, int) { return size; })});
    const Value aligned =
        graph_.add(op::Embed{matrix_of(kVocabulary, 128, [](int row, int) { return row % 2; })});
    graph_.add(op::KvWrite{cache}, {aligned, same});
    graph_.add(op::Attention{cache}, {aligned});
    EXPECT_LT(error(70, 37), 1e-3 * std::abs(size) + 1e-20) << size;
  }
  // Here a score that wrapped round would choose the other kind of value.
  const int other = graph_.add_cache({1, 128});
  const Value keys = graph_.add(op::Embed{matrix_of(kVocabulary, 128, [](int row, int) { return row % 2; })});
  graph_.add(op::KvWrite{other}, {keys, keys});
  graph_.add(op::Attention{other}, {keys});
  EXPECT_LT(error(70, 37), 1e-3);
}

TEST_P(Ops, AttentionOverAnFp8Cache) {
  attend({2, 40, 50}, 4, true);
  EXPECT_LT(error(70, 30, true), 5e-6);
}

TEST_P(Ops, AttentionOverAnInt8Cache) {
  CpuOptions int8 = options(false);
  int8.precision.fp8_cache = int8.precision.prefer_int8_cache = true;
  const bool has_int8 = GetParam().starts_with("avx");  // the others store fp8
  for (const auto& [head_dim, heads] : {std::pair{128, 2}, {41, 14}}) {
    graph_ = {};
    attend({2, head_dim, 50}, heads, true);
    const std::vector<Token> sequence = tokens(70, kVocabulary);
    Harness harness(graph_, int8, {sequence});
    const Table got = harness.run(0, 30);
    // An fp8 cache is several times as far from the 16-bit one.
    EXPECT_LT(largest_difference(got, interpret(graph_, sequence, !has_int8)), has_int8 ? 0.04 : 5e-6);
    EXPECT_EQ(largest_difference(harness.run(0, 1), got), 0);
    EXPECT_LT(harness.runner().cache_layout().groups[0].block_bytes,
              options(false).backend().profile(graph_, {}).layout.groups[0].block_bytes);
  }
}

TEST_P(Ops, ValuesTooLargeForTheCacheSaturate) {
  const int cache = graph_.add_cache({1, 16, 1});
  graph_.add(op::KvWrite{cache}, {input(16), input(16, 0x1p17F)});
  graph_.add(op::Attention{cache}, {input(16)});
  EXPECT_LT(error(), 0.05);
}

TEST_P(Ops, CausalConv) {
  for (const int chunk_rows : {1, 2, 11}) {
    graph_.add(op::CausalConv{4, normal(4 * 531)}, {input(531)});
    EXPECT_LT(error(11, chunk_rows), 5e-6) << chunk_rows;
  }
}

TEST_P(Ops, CausalConvWithABiasAndDilation) {
  graph_.add(op::CausalConv{3, normal(3 * 531), normal(531), Activation::kIdentity, 3}, {input(531)});
  EXPECT_LT(error(20, 4), 5e-6);
}

TEST_P(Ops, Compress) {
  graph_.add(op::Compress{3, 70}, {input(70)});
  EXPECT_LT(error(20, 7), 2e-6);
  for (const int halves : {1, 2}) {
    graph_.add(op::Compress{4, 70, halves == 2, normal(4 * 70 * halves)},
               {input(70 * halves), input(70 * halves, 3)});
    EXPECT_LT(error(30, 7), 3e-6) << halves;
  }
}

TEST_P(Ops, NgramEmbed) {
  for (const int chunk_rows : {1, 70}) {
    graph_.add(op::NgramEmbed{{weights(20, 5), weights(28, 5)},
                              {0x123456789ABCDF, 0x3141592653589, 77},
                              2,
                              {7, 11, 13, 17},
                              {0, 7, 18, 31},
                              3});
    EXPECT_EQ(error(200, chunk_rows), 0) << chunk_rows;
  }
}

TEST_P(Ops, EveryStateRollsBackToAnyDraftPosition) {
  const Graph graph = every_recurrent_op(kVocabulary);
  expect_exact_rollback(
      [&](auto sequences) { return Harness(graph, options(true, 3), std::move(sequences)); });
}

TEST_P(Ops, SelectiveScan) {
  for (const int head_dim : {10, 150}) {
    const op::SelectiveScan scan{4, head_dim, 2, 12, {0.01F, 0.3F, 1, 9}, normal(4), normal(4), 0.1F, 2};
    graph_.add(scan, {input(4 * head_dim + 2 * 2 * 12), input(4, 2)});
    EXPECT_LT(error(20, 7), 5e-5) << head_dim;
  }
}

TEST_P(Ops, GatedDeltaWithADecayForEachChannel) {
  graph_.add(op::GatedDelta{2, 2, 12, 50, {0.3F, 2}, normal(24), true}, {input(148), input(24, 4), input(2)});
  EXPECT_LT(error(20, 7), 2e-6);
}

TEST_P(Ops, TopKRouterWithABiasGroupsOrGivenExperts) {
  using enum op::TopKRouter::Scoring;
  for (const auto scoring : {kSoftmax, kSigmoid, kSqrtSoftplus}) {
    for (const bool renormalize : {false, true}) {
      graph_.add(op::TopKRouter{3, renormalize, normal(12), scoring, normal(12, 0.3F), 4, 2, 0.01F},
                 {input(12)});
      EXPECT_LT(error(40, 40), 2e-6) << static_cast<int>(scoring);
    }
  }
  const Value given = graph_.add(
      op::Embed{matrix_of(kVocabulary, 2, [](int row, int column) { return (row + 5 * column) % 9; })});
  graph_.add(op::TopKRouter{.top_k = 2, .scoring = kSqrtSoftplus}, {input(9), given});
  EXPECT_LT(error(), 1e-6);
}

TEST_P(Ops, ExpertsWithNoGateOrWeightsOnTheInput) {
  for (const bool has_gate : {false, true}) {
    op::Experts moe{.gating = {has_gate ? Activation::kSilu : Activation::kRelu2},
                    .weight_on_input = has_gate};
    for (int i = 0; i < 6; ++i)
      moe.experts.push_back({{has_gate ? weights(20, 37) : nullptr}, {weights(20, 37)}, {weights(37, 20)}});
    graph_.add(moe, {input(37), graph_.add(op::TopKRouter{2}, {input(6)})});
    EXPECT_LT(error(30, 14), 1e-5) << has_gate;
  }
}

TEST_P(Ops, GatedDelta) {
  for (const int value_dim : {10, 150}) {
    const op::GatedDelta delta{2, 4, 12, value_dim, {0.01F, 0.3F, 1, 9}, normal(4)};
    graph_.add(delta, {input(2 * 2 * 12 + 4 * value_dim), input(4, 16), input(4)});
    EXPECT_LT(error(20, 7), 2e-6) << value_dim;
  }
}

TEST_P(Ops, TopKRouter) {
  graph_.add(op::TopKRouter{3, true, normal(9)}, {input(9)});
  EXPECT_LT(error(), 1e-6);
  graph_.add(op::TopKRouter{3, false}, {input(9)});
  EXPECT_LT(error(), 1e-6);
  graph_.add(op::TopKRouter{3}, {input(9, 0)});
  EXPECT_LT(error(), 1e-6);
}

TEST_P(Ops, Experts) {
  for (const int inner : {9, 70}) {
    op::Experts moe{.gating = {.limit = 1.5F}};
    for (int i = 0; i < 6; ++i) {
      moe.experts.push_back({{weights(inner, 37), normal(inner)},
                             {weights(inner, 37), normal(inner)},
                             {weights(37, inner), normal(37)}});
    }
    graph_.add(moe, {input(37), graph_.add(op::TopKRouter{2}, {input(6)})});
    EXPECT_LT(error(30, 14), 5e-6) << inner;
  }
}

SLUICE_ON_EACH_INSTRUCTION_SET(Ops);

}  // namespace
}  // namespace sluice::test
