// Same request, same bits: on a model with every kind of layer.
#include <algorithm>
#include <cmath>

#include "backend/harness.h"

namespace sluice::test {
namespace {

using enum Encoding::Codes;

constexpr int kVocabulary = 45;
constexpr int kHidden = 40;
constexpr Encoding kInt8{.codes = kUint8, .zero = 128, .group_size = 32};
constexpr Encoding kInt4{.codes = kUint4, .group_size = 32, .offsets = true};

class Invariance : public OnEachInstructionSet {
 protected:
  Graph hybrid_model() {
    Graph graph;
    const auto linear = [&](Value x, int width, const Encoding& encoding) {
      return graph.add(op::Linear{{weights(width, x.width, encoding)}}, {x});
    };
    Value hidden = input(graph, kVocabulary, kHidden);
    const auto normed = [&] { return graph.add(op::Norm{kHidden, 1e-5F, normal(kHidden)}, {hidden}); };
    const auto add = [&](Value change) { hidden = graph.add(op::Add{}, {hidden, change}); };
    const Value angles = graph.add(op::RopeCosSin{{1, 0.1F, 0.01F, 0.001F}});
    const auto attention = [&](int cache, bool writes) {
      const Value x = normed();
      const Value queries = linear(x, 24, kInt8);
      if (writes) {
        const Value keys = linear(x, 8, kInt4);
        const Value values = linear(x, 8, {kBF16});
        graph.add(op::KvWrite{cache}, {graph.add(op::Rope{8, 4}, {keys, angles}), values});
      }
      const Value turned = graph.add(op::Rope{8, 4}, {queries, angles});
      add(linear(graph.add(op::Attention{cache, 0.5F, normal(3)}, {turned}), kHidden, {kF16}));
    };

    attention(graph.add_cache({1, 8, 20}), true);
    graph.add_output("first_layer", hidden);

    Value x = normed();
    const Value qkv = graph.add(op::CausalConv{4, normal(4 * 32)}, {linear(x, 32, kInt8)});
    const op::GatedDelta delta{1, 2, 8, 8, {0.1F, 1}, normal(2)};
    add(linear(graph.add(delta, {qkv, linear(x, 2, {}), linear(x, 2, {})}), kHidden, kInt4));

    x = normed();
    op::Experts moe;
    for (int i = 0; i < 4; ++i) {
      moe.experts.push_back(
          {{weights(16, kHidden, kInt4)}, {weights(16, kHidden, kInt8)}, {weights(kHidden, 16, kInt8)}});
    }
    add(graph.add(moe, {x, graph.add(op::TopKRouter{2}, {linear(x, 4, {})})}));

    x = normed();
    const op::SelectiveScan scan{2, 8, 1, 4, {0.1F, 1}, normal(2), normal(2)};
    add(linear(graph.add(scan, {linear(x, 24, kInt8), linear(x, 2, {})}), kHidden, kInt8));

    // A latent cache, and then a window beside the compressed entries that an indexer chooses.
    x = normed();
    const auto written = [&](Value keys, int window, KvCache::Values values, int ratio) {
      const int cache = graph.add_cache({1, 8, window, 0, false, values, ratio});
      graph.add(op::KvWrite{cache}, {keys});
      return cache;
    };
    const Value latent = linear(x, 8, {});
    const Value pooled = graph.add(op::Compress{2, 8, false, normal(16)}, {latent, linear(x, 8, {})});
    const Value heads = graph.add(op::GroupedLinear{{{weights(8, 20, kInt8)}, {weights(8, 20, kInt8)}}}, {x});
    const Value dense =
        graph.add(op::Attention{written(latent, 0, KvCache::Values::kInKeys, 1), 0.3F}, {heads});
    const Value chosen =
        graph.add(op::Indexer{written(pooled, 0, KvCache::Values::kNone, 2), 30}, {x, linear(x, 5, {})});
    const op::SparseAttention sparse{{written(pooled, 0, KvCache::Values::kInKeys, 2), 0.3F},
                                     1,
                                     written(latent, 20, KvCache::Values::kInKeys, 1)};
    add(linear(graph.add(op::Concat{}, {dense, graph.add(sparse, {heads, chosen})}), kHidden, kInt8));

    const int full = graph.add_cache({1, 8});
    attention(full, true);
    attention(full, false);
    x = normed();
    graph.add_output(kHiddenStates, x);
    linear(x, kVocabulary, {kBF16});
    return graph;
  }
};

TEST_P(Invariance, TheModelMatchesTheInterpreter) {
  const Graph graph = hybrid_model();
  const std::vector<Token> sequence = tokens(70, kVocabulary);
  // A key or value that rounds to the other f16 moves by a thousandth.
  EXPECT_LT(largest_difference(Harness(graph, options(), {sequence}).run(0, 33), interpret(graph, sequence)),
            3e-3);
}

TEST_P(Invariance, LogitsIgnoreChunkingBatchingThreadsAndBlockIds) {
  const Graph graph = hybrid_model();
  std::vector<std::vector<Token>> sequences;
  for (const int length : {1100, 1, 33, 64, 150}) sequences.push_back(tokens(length, kVocabulary));
  Harness alone(graph, options(false, 1), sequences);
  for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) alone.run(sequence, 1100);

  for (const int threads : {2, 5}) {
    Harness together(graph, options(false, threads), sequences);
    const int logit_period = threads - 1;
    while (together.rows_left(0) > 0) {
      std::vector<Harness::Chunk> chunks;
      for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) {
        const int rows = std::min(together.rows_left(sequence),
                                  random_() % 2 == 0 ? 1 : 1 + static_cast<int>(random_() % 40));
        if (rows > 0) chunks.push_back({sequence, rows});
      }
      std::shuffle(chunks.begin(), chunks.end(), random_);
      together.step(chunks, logit_period);
      together.relocate(chunks.front().sequence);
    }
    for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) {
      ASSERT_EQ(together.rows_left(sequence), 0);
      for (size_t at = 0; at < sequences[sequence].size(); at += logit_period) {
        ASSERT_EQ(together.logits(sequence)[at], alone.logits(sequence)[at]) << sequence << " at " << at;
      }
    }
  }
}

// The first is computed for every row, and the second only for the rows that want logits.
TEST_P(Invariance, NamedOutputsAreRightAndIgnoreBatching) {
  const Graph graph = hybrid_model();
  const std::vector<Token> sequence = tokens(40, kVocabulary);
  for (const char* name : {"first_layer", "hidden_states"}) {
    Harness harness(graph, options(), {sequence, sequence, tokens(9, kVocabulary)});
    harness.read_instead(name);
    const Table& alone = harness.run(0, 40);
    EXPECT_LT(largest_difference(alone, interpret(up_to_output(graph, name), sequence)), 3e-3) << name;
    harness.step({{2, 9}, {1, 25}}, 3);
    harness.step({{1, 15}}, 3);
    for (int at = 0; at < 40; at += 3) ASSERT_EQ(harness.logits(1)[at], alone[at]) << name << at;

    harness.read_instead("nothing");
    EXPECT_THROW(harness.run(0, 40), std::invalid_argument);
  }
}

TEST_P(Invariance, AUsedSlotAndUsedBlocksLeaveNoTrace) {
  Harness harness(hybrid_model(), options(false), {tokens(50, kVocabulary)});
  const Table fresh = harness.run(0, 50);
  EXPECT_EQ(largest_difference(harness.run(0, 1), fresh), 0);
}

TEST_P(Invariance, NotANumberInOneSequenceStaysThere) {
  Graph graph;
  const Value x = graph.add(op::Embed{matrix_of(
      2, 32, [](int row, int column) { return row == 0 ? 0.1F * static_cast<float>(column) : NAN; })});
  op::Experts moe{{3, {{weights(32, 32, kInt8)}, {weights(32, 32, kInt8)}, {weights(32, 32, kInt8)}}}};
  const Value mixed =
      graph.add(moe, {x, graph.add(op::TopKRouter{2}, {graph.add(op::Columns{{0, 1, 2}}, {x})})});
  const int cache = graph.add_cache({1, 32});
  graph.add(op::KvWrite{cache}, {mixed, mixed});
  graph.add(op::Attention{cache}, {mixed});

  Harness harness(graph, options(false), {{0, 0, 0}, {1, 1, 1}});
  harness.step({{1, 3}, {0, 3}});
  const Table beside = harness.logits(0);
  EXPECT_EQ(largest_difference(harness.run(0, 3), beside), 0);
}

SLUICE_ON_EACH_INSTRUCTION_SET(Invariance);

}  // namespace
}  // namespace sluice::test
