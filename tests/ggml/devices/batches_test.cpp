// Mixed batches, on a model with every kind of layer.
#include <algorithm>
#include <cmath>

#include "ggml/devices/fixture.h"

namespace sluice::test {
namespace {

constexpr int kHidden = 64;

class Batches : public OnDevice {
 protected:
  // Its last layer reads its first layer's cache, which on two devices is the other one's.
  Graph hybrid_model() {
    Graph graph;
    const auto linear = [&](Value x, int width) {
      return graph.add(op::Linear{{weights(width, x.width)}}, {x});
    };
    Value hidden = input(graph, kVocabulary, kHidden);
    const auto normed = [&] { return graph.add(op::Norm{kHidden, 1e-5F}, {hidden}); };
    const auto add = [&](Value change) { hidden = graph.add(op::Add{}, {hidden, change}); };
    const Value angles = graph.add(op::RopeCosSin{{1, 0.1F, 0.01F, 0.001F}});
    const auto turned = [&](Value x) { return graph.add(op::Rope{64, 4}, {x, angles}); };
    const auto attention = [&](int cache, bool writes) {
      const Value x = normed();
      if (writes) graph.add(op::KvWrite{cache}, {turned(linear(x, 64)), linear(x, 64)});
      add(linear(graph.add(op::Attention{cache, 0.2F, normal(2)}, {turned(linear(x, 128))}), kHidden));
    };

    const int full = graph.add_cache({1, 64});
    attention(full, true);
    const Value x = normed();
    const Value qkv = graph.add(op::CausalConv{4, normal(4 * 128)}, {linear(x, 128)});
    add(linear(
        graph.add(op::GatedDelta{1, 2, 32, 32, {0.1F, 1}, normal(2)}, {qkv, linear(x, 2), linear(x, 2)}),
        kHidden));
    attention(graph.add_cache({1, 64, 20}), true);
    attention(full, false);
    linear(normed(), kVocabulary);
    return graph;
  }

  // Of the positions that have logits.
  static double error(Table got, const Table& expected) {
    for (size_t at = 0; at < got.size(); ++at) {
      if (at % 3 != 0) got[at] = expected[at];
    }
    return largest_difference(got, expected);
  }
};

TEST_P(Batches, MatchTheCpuBackendWhateverTheMatesAndPlaces) {
  const Graph graph = hybrid_model();
  std::vector<std::vector<Token>> sequences;
  for (const int length : {600, 1, 33, 64, 150, 150}) sequences.push_back(tokens(length, kVocabulary));
  Runner alone(graph, {.threads = 1, .float32 = true}, sequences);
  for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) alone.run(sequence, 600);

  for (const auto& [float32, spread] : {std::pair{true, 1}, {true, 9}, {false, 1}, {false, 9}}) {
    Runner together(compiler(graph, options(float32)), sequences, spread);
    together.step({{0, 520}}, 3);
    for (;;) {
      std::vector<Runner::Chunk> chunks;
      for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) {
        const int wanted = random_() % 3 != 0 ? 1 : 1 + static_cast<int>(random_() % 60);
        if (const int rows = std::min(together.rows_left(sequence), wanted))
          chunks.push_back({sequence, rows});
      }
      if (chunks.empty()) break;
      std::shuffle(chunks.begin(), chunks.end(), random_);
      together.step(chunks, 3);
      together.relocate(chunks.front().sequence);
    }
    for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) {
      EXPECT_LT(error(together.logits(sequence), alone.logits(sequence)), float32 ? bound(3e-3, 0.03) : 0.05)
          << float32 << ' ' << spread << ' ' << sequence;
    }
  }
}

TEST_P(Batches, MoreLengthsThanOnePassHolds) {
  const Graph graph = hybrid_model();
  std::vector<std::vector<Token>> sequences;
  std::vector<Runner::Chunk> chunks;
  for (int sequence = 0; sequence < 20; ++sequence) {
    sequences.push_back(tokens(1 + sequence * 7 % 20, kVocabulary));
    chunks.push_back({sequence, static_cast<int>(sequences.back().size())});
  }
  Runner runner(compiler(graph, options()), sequences);
  runner.step(chunks);
  for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) {
    EXPECT_LT(largest_difference(runner.logits(sequence), interpret(graph, sequences[sequence])),
              bound(3e-3, 0.03))
        << sequence;
  }
}

TEST_P(Batches, AUsedSlotAndUsedPagesLeaveNoTrace) {
  const Graph graph = hybrid_model();
  Runner runner(compiler(graph, options()), {tokens(50, kVocabulary)});
  const Table fresh = runner.run(0, 20);
  EXPECT_EQ(largest_difference(runner.run(0, 20), fresh), 0);
}

TEST_P(Batches, NotANumberInOneSequenceStaysThere) {
  Graph graph;
  const Value x = graph.add(op::Embed{matrix_of(
      2, 64, [](int row, int column) { return row == 0 ? 0.05F * static_cast<float>(column) : NAN; })});
  op::Experts mixture{{3, {{weights(64, 64)}, {weights(64, 64)}, {weights(64, 64)}}}};
  const Value mixed =
      graph.add(mixture, {x, graph.add(op::TopKRouter{2}, {graph.add(op::Columns{{0, 1, 2}}, {x})})});
  const int cache = graph.add_cache({1, 64});
  graph.add(op::KvWrite{cache}, {mixed, mixed});
  graph.add(op::Attention{cache}, {mixed});

  for (const bool float32 : {true, false}) {
    Runner runner(compiler(graph, options(float32)), {{0, 0, 0}, {1, 1, 1}});
    runner.step({{1, 3}, {0, 3}});
    EXPECT_LT(largest_difference(runner.logits(0), interpret(graph, {0, 0, 0})), 0.05) << float32;
  }
}

TEST_P(Batches, EachDeviceHoldsItsShare) {
  const ggml::Footprint footprint = ggml::footprint(hybrid_model(), {64, 4, 4, 256}, options());
  size_t total = 0;
  for (const ggml::Share& share : footprint.shares) total += share.weight_bytes;
  for (const ggml::Share& share : footprint.shares) {
    EXPECT_GT(share.weight_bytes, total / footprint.shares.size() * 2 / 3);
    EXPECT_GT(share.stateful_layers, 0);
    EXPECT_GT(share.working_bytes, 64 * kHidden * sizeof(float));
  }
}

TEST_P(Batches, AFaultyBatchIsAnException) {
  const Graph graph = hybrid_model();
  Runner runner(compiler(graph, options()), {{kVocabulary}});
  EXPECT_THROW(runner.step({{0, 1}}), std::out_of_range);
  const std::vector<BlockId> table = {1000};
  EXPECT_THROW(runner.program().run({{0}, {{0, 1, 0, {table, table}}}, {0}}), std::out_of_range);
  EXPECT_THROW(runner.program().copy_state(0, 1000), std::out_of_range);
}

SLUICE_ON_DEVICE(Batches);

}  // namespace
}  // namespace sluice::test
