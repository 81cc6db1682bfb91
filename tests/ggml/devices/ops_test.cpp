// Each op against the interpreter.
#include <gmock/gmock.h>

#include <cmath>

#include "ggml/devices/fixture.h"

namespace sluice::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// With blocks this far apart, gathering them moves fewer bytes than masking the pool.
constexpr int kScattered = 40;

class Ops : public OnDevice {
 protected:
  Value input(int width, float deviation = 1) {
    return graph_.add(op::Scale{deviation}, {OnDevice::input(graph_, kVocabulary, width)});
  }

  // Of the graph's last node, over a random sequence run in chunks.
  double error(int length, int chunk_rows, const ggml::Options& chosen, int spread = 1) {
    const std::vector<Token> sequence = tokens(length, kVocabulary);
    const double difference =
        largest_difference(Harness(compiler(graph_, chosen), {sequence}, spread).run(0, chunk_rows),
                           interpret(graph_, sequence));
    graph_ = {};
    return difference;
  }
  double error(int length = 11, int chunk_rows = 5) { return error(length, chunk_rows, options()); }

  void attend(const KvCache& shape, int heads, bool sinks = false) {
    const int cache = graph_.add_cache(shape);
    const int width = shape.heads * shape.head_dim;
    graph_.add(op::KvWrite{cache}, {input(width), input(width)});
    const float scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
    graph_.add(op::Attention{cache, scale, sinks ? normal(heads, 2) : std::vector<float>()},
               {input(heads * shape.head_dim)});
  }

  Graph graph_;
};

TEST_P(Ops, EmbedScaleAddAndColumns) {
  for (const std::vector<int>& indices : {std::vector{36, 0, 5, 5}, {3, 4, 5}}) {
    const Value positions = graph_.add(op::Embed{weights(11, 37, {Encoding::Codes::kBF16}), true});
    graph_.add(op::Columns{indices}, {graph_.add(op::Add{}, {input(37, 3), positions})});
    EXPECT_LT(error(), 2e-6);
  }
}

TEST_P(Ops, Norm) {
  graph_.add(op::Norm{37, 0.1F, normal(37)}, {input(111)});
  EXPECT_LT(error(), 1e-5);
  graph_.add(op::Norm{37, 1e-5F, normal(37), normal(37), true}, {input(37)});
  EXPECT_LT(error(), 1e-5);
}

TEST_P(Ops, RopeOverAllOrPartOfAHead) {
  for (const auto& [pairs, distance] : {std::pair{21, 21}, {5, 5}, {5, 21}}) {
    graph_.add(op::Rope{42, distance}, {input(126), graph_.add(op::RopeCosSin{normal(pairs), 1.3F})});
    EXPECT_LT(error(), bound(2e-5, 1e-3)) << pairs << " pairs at " << distance;
  }
}

TEST_P(Ops, ActivationsNearZeroAndFarFromIt) {
  using enum Activation;
  for (const Activation activation : {kSilu, kGeluTanh, kGeluErf, kRelu, kSigmoid, kTanh}) {
    for (const float deviation : {2.0F, 256.0F}) {
      graph_.add(op::Activate{activation}, {input(37, deviation)});
      EXPECT_LT(error(), 1e-5 * deviation) << static_cast<int>(activation);
      graph_.add(op::Glu{{activation}}, {input(37, deviation), input(37)});
      EXPECT_LT(error(11, 5, options(false)), (activation == kGeluTanh ? 5e-3 : 1e-5) * deviation)
          << static_cast<int>(activation);
    }
  }
}

TEST_P(Ops, GluWithALimitOrOneGate) {
  graph_.add(op::Glu{{.limit = 7}}, {input(37, 8), input(37, 8)});
  EXPECT_LT(error(), 1e-4);
  graph_.add(op::Glu{{.limit = 7}}, {input(1, 8), input(37, 8)});
  EXPECT_LT(error(), 1e-4);
  graph_.add(op::Glu{{Activation::kSigmoid}}, {input(1), input(301)});
  EXPECT_LT(error(), 1e-5);
}

TEST_P(Ops, AttentionInPlaceAndGathered) {
  for (const int spread : {1, kScattered}) {
    for (const int window : {0, 1, 33}) {
      for (const int chunk_rows : {3, 70}) {
        SCOPED_TRACE(testing::Message() << spread << ' ' << window << ' ' << chunk_rows);
        attend({2, 40, window}, 6, window > 0);
        EXPECT_LT(error(100, chunk_rows, options(), spread), bound(1e-5, 5e-3));
        // Flash attention rounds the queries to f16, and on the CPU its sums too.
        attend({2, 64, window}, 4, window > 0);
        EXPECT_LT(error(100, chunk_rows, options(false), spread), 0.01);
      }
    }
  }
}

TEST_P(Ops, AttentionOverAnInt8Cache) {
  for (const bool float32 : {false, true}) {
    for (const int spread : {1, kScattered}) {
      ggml::Options chosen = options(float32);
      chosen.precision.fp8_cache = true;
      attend({1, 64, 50}, 2, true);
      const size_t block_bytes = ggml::footprint(graph_, {1, 1, 1, 1}, chosen).layout.groups[0].block_bytes;
      EXPECT_EQ(block_bytes, 2 * kBlockTokens * (64 + 2 * 2));
      EXPECT_LT(error(70, 30, chosen, spread), 0.04);
    }
  }
}

TEST_P(Ops, CausalConv) {
  for (const int chunk_rows : {1, 2, 11}) {
    graph_.add(op::CausalConv{4, normal(4 * 531)}, {input(531)});
    EXPECT_LT(error(11, chunk_rows), 1e-5) << chunk_rows;
  }
}

TEST_P(Ops, GatedDelta) {
  for (const int key_heads : {2, 4}) {
    graph_.add(op::GatedDelta{key_heads, 4, 32, 32, {0.01F, 0.3F, 1, 9}, normal(4)},
               {input((2 * key_heads + 4) * 32), input(4, 16), input(4)});
    EXPECT_LT(error(20, 7), 1e-5) << key_heads;
  }
}

TEST_P(Ops, Experts) {
  for (const op::TopKRouter& route :
       {op::TopKRouter{1}, op::TopKRouter{3, false}, op::TopKRouter{2, true, normal(6)}}) {
    op::Experts moe{.gating = {.limit = 1.5F}};
    for (int i = 0; i < 6; ++i) {
      moe.experts.push_back(
          {{weights(72, 40), normal(72)}, {weights(72, 40), normal(72)}, {weights(40, 72), normal(40)}});
    }
    graph_.add(moe, {input(40), graph_.add(route, {input(6)})});
    EXPECT_LT(error(30, 14), bound(1e-5, 0.02)) << route.top_k;
  }
}

TEST_P(Ops, WhatCannotRunIsRefusedByName) {
  const auto load = [&] { ggml::footprint(graph_, {4, 1, 1, 4}, options()); };
  graph_.add(op::Scale{2}, {graph_.add(op::TopKRouter{2}, {input(6)})});
  EXPECT_THAT(load, ThrowsMessage<Unsupported>(HasSubstr("TopKRouter op")));
  graph_ = {};
  graph_.add(op::GatedDelta{1, 1, 16, 32, {1}, {0}}, {input(64), input(1), input(1)});
  EXPECT_THAT(load, ThrowsMessage<Unsupported>(HasSubstr("16 and 32")));
}

SLUICE_ON_DEVICE(Ops);

}  // namespace
}  // namespace sluice::test
