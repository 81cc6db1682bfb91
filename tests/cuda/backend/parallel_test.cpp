// Tensor, expert and pipeline parallelism, and their combinations.
#include <gmock/gmock.h>

#include <map>

#include "cuda/backend/fixture.h"

namespace sluice::test {
namespace {

constexpr int kWidth = 40;
constexpr int kHead = 32;

struct Layout {
  size_t gpus;
  cuda::Parallelism parallelism;
  bool float32 = false;
};

class Parallel : public OnCuda {
 protected:
  Projection bf16(int outputs, int inputs) { return projection(outputs, inputs, {Encoding::Codes::kBF16}); }
  Value linear(Value x, int outputs) { return graph_.add(op::Linear{bf16(outputs, x.width)}, {x}); }
  Value norm(Value x) { return graph_.add(op::Norm{x.width, 1e-5F}, {x}); }

  // The router takes all of its experts, so that rounding cannot change its choice.
  void build_model() {
    const MatrixPtr table = weights(kVocabulary, kWidth, {Encoding::Codes::kBF16});
    const Value angles = graph_.add(op::RopeCosSin{normal(4)});
    Value x = graph_.add(op::Embed{table});
    graph_.add_output("embeddings", x);
    for (int layer = 0; layer < 2; ++layer) {
      const Value h = norm(x);
      const std::array qkv = {linear(h, 3 * kHead), linear(h, 3 * kHead), linear(h, 3 * kHead)};
      const int cache = graph_.add_cache({3, kHead, 20});
      graph_.add(op::KvWrite{cache}, {graph_.add(op::Rope{kHead, 4}, {qkv[1], angles}), qkv[2]});
      const Value queries = graph_.add(op::Rope{kHead, 4}, {qkv[0], angles});
      x = graph_.add(op::Add{}, {x, linear(graph_.add(op::Attention{cache, 0.1F}, {queries}), kWidth)});
      if (layer > 0) break;
      op::Experts moe;
      for (int i = 0; i < 4; ++i)
        moe.experts.push_back({bf16(96, kWidth), bf16(96, kWidth), bf16(kWidth, 96)});
      const Value routed = norm(x);
      x = graph_.add(op::Add{},
                     {x, graph_.add(moe, {routed, graph_.add(op::TopKRouter{4}, {linear(routed, 4)})})});
    }
    graph_.add(op::Linear{{table}}, {norm(x)});
  }

  // False if this machine has too few GPUs.
  bool use(const Layout& layout) {
    device_count_ = layout.gpus;
    parallelism_ = layout.parallelism;
    precision_ = {.float32 = layout.float32};
    build_model();
    return parallelism_.ranks == 1 || cuda::devices().size() >= layout.gpus;
  }
};

const std::map<std::string, Layout> kLayouts = {
    {"TwoRanks", {2, {.ranks = 2}, true}},
    {"ThreeRanks", {3, {.ranks = 3}}},
    {"WholeExperts", {2, {.ranks = 2, .expert_parallel = true}}},
    {"RanksStagesAndOffloading", {4, {.ranks = 2, .expert_parallel = true, .offload_bytes = 1}, true}}};

using Layouts = Parallel;

INSTANTIATE_TEST_SUITE_P(Gpus, Layouts,
                         testing::Values("TwoRanks", "ThreeRanks", "WholeExperts",
                                         "RanksStagesAndOffloading"),
                         [](const auto& layout) { return layout.param; });

// With three ranks, the long steps scatter their terms and the short ones gather them.
TEST_P(Layouts, MatchTheInterpreterWithTheSameBitsInAnyBatch) {
  if (!use(kLayouts.at(GetParam()))) GTEST_SKIP();
  EXPECT_THAT(backend()->profile(graph_, {1, 1, 1, 1}).notes.front(),
              testing::StartsWith("tensor parallelism over"));
  const std::vector<Token> sequence = tokens(35, kVocabulary);
  Harness runs = harness({sequence, sequence, sequence});
  runs.step({{0, 26}, {1, 2}}, 1);
  runs.relocate(0);
  for (int i = 0; i < 3; ++i) runs.step({{0, 1}, {1, 2}});
  runs.step({{1, 27}, {0, 6}});
  EXPECT_LT(largest_difference(runs.run(2, 35), interpret(graph_, sequence)),
            precision_.float32 ? 0.005 : 0.1);
  EXPECT_EQ(largest_difference(runs.logits(0), runs.logits(2)), 0);
  EXPECT_EQ(largest_difference(runs.logits(1), runs.logits(2)), 0);
}

TEST_F(Parallel, RanksOutliveAFaultyBatch) {
  if (!use({2, {.ranks = 2}})) GTEST_SKIP();
  Harness runs = harness({{1, kVocabulary - 1}, {1, kVocabulary}});
  const Table before = runs.run(0, 2);
  EXPECT_THROW(runs.run(1, 2), std::out_of_range);
  EXPECT_EQ(largest_difference(runs.run(0, 2), before), 0);
}

TEST_F(Parallel, MicrobatchesGiveTheBitsOfOneDevice) {
  use({1});
  const std::vector<std::vector<Token>> sequences = {tokens(200, kVocabulary), tokens(100, kVocabulary),
                                                     tokens(230, kVocabulary)};
  const auto outputs = [&](const std::string& name) {
    Harness runs = harness(sequences);
    runs.read_instead(name);
    runs.step({{0, 200}, {1, 100}, {2, 230}}, 40);
    return std::array{runs.logits(0), runs.logits(1), runs.logits(2)};
  };
  const std::array alone = {outputs(std::string(kMainOutput)), outputs("embeddings")};
  device_count_ = 3;
  parallelism_.prefers_pipelining = true;
  EXPECT_THAT(backend()->profile(graph_, {1, 1, 1, 1}).notes.front(),
              testing::HasSubstr("3 stages, which overlap"));
  EXPECT_EQ(outputs(std::string(kMainOutput)), alone[0]);
  EXPECT_EQ(outputs("embeddings"), alone[1]);
}

}  // namespace
}  // namespace sluice::test
