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
  for (const Activation activation : {kSilu, kGeluTanh, kGeluErf, kRelu, kSigmoid, kTanh}) {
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
