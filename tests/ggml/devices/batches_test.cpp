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
    graph.add_output("first_layer", hidden);
    const Value x = normed();
    const Value qkv = graph.add(op::CausalConv{4, normal(4 * 128)}, {linear(x, 128)});
    add(linear(
        graph.add(op::GatedDelta{1, 2, 32, 32, {0.1F, 1}, normal(2)}, {qkv, linear(x, 2), linear(x, 2)}),
        kHidden));
    attention(graph.add_cache({1, 64, 20}), true);
    attention(full, false);
    const Value last = normed();
    graph.add_output(kHiddenStates, last);
    linear(last, kVocabulary);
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

TEST_P(Batches, MatchTheCpuBackendInAnyBatchAndBlocks) {
  const Graph graph = hybrid_model();
  std::vector<std::vector<Token>> sequences;
  for (const int length : {600, 1, 33, 64, 150, 150}) sequences.push_back(tokens(length, kVocabulary));
  Harness alone(graph, {.threads = 1, .precision = {.float32 = true}}, sequences);
  for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) alone.run(sequence, 600);

  for (const auto& [float32, spread] : {std::pair{true, 1}, {true, 9}, {false, 1}, {false, 9}}) {
    Harness together(compiler(graph, options(float32)), sequences, spread);
    together.step({{0, 520}}, 3);
    for (;;) {
      std::vector<Harness::Chunk> chunks;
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

TEST_P(Batches, MoreLengthsThanOneMicroBatchHolds) {
  const Graph graph = hybrid_model();
  std::vector<std::vector<Token>> sequences;
  std::vector<Harness::Chunk> chunks;
  for (int sequence = 0; sequence < 20; ++sequence) {
    sequences.push_back(tokens(1 + sequence * 7 % 20, kVocabulary));
    chunks.push_back({sequence, static_cast<int>(sequences.back().size())});
  }
  Harness harness(compiler(graph, options()), sequences);
  harness.step(chunks);
  for (int sequence = 0; sequence < std::ssize(sequences); ++sequence) {
    EXPECT_LT(largest_difference(harness.logits(sequence), interpret(graph, sequences[sequence])),
              bound(3e-3, 0.03))
        << sequence;
  }
}

TEST_P(Batches, NamedOutputsOfOneMicroBatchAndOfSeveral) {
  const Graph graph = hybrid_model();
  std::vector<std::vector<Token>> sequences;
  std::vector<Harness::Chunk> chunks;
  for (int sequence = 0; sequence < 20; ++sequence) {
    sequences.push_back(tokens(20 - sequence, kVocabulary));
    chunks.push_back({sequence, 20 - sequence});
  }
  for (const char* name : {"first_layer", "hidden_states"}) {
    Harness harness(compiler(graph, options()), sequences);
    harness.read_instead(name);
    harness.step(chunks, 3);
    for (const int sequence : {0, 9, 19}) {
      const Table expected = interpret(up_to_output(graph, name), sequences[sequence]);
      EXPECT_LT(error(harness.logits(sequence), expected), bound(3e-3, 0.03)) << name << sequence;
      EXPECT_LT(largest_difference(harness.run(sequence, 7), expected), bound(3e-3, 0.03))
          << name << sequence;
    }
  }
}

TEST_P(Batches, TheBackendProfilesEachDevice) {
  std::vector<ggml::DeviceInfo> devices;
  for (const std::string& name : options().devices) {
    for (const ggml::DeviceInfo& device : ggml::devices()) {
      if (device.name == name) devices.push_back(device);
    }
  }
  const ggml::GgmlBackend backend({}, options().pool, devices);
  const MemoryProfile profile = backend.profile(hybrid_model(), {64, 4, 4, 256});
  EXPECT_TRUE(backend.kernels().ends_with(devices.back().name + " through ggml " + ggml::version()));
  ASSERT_EQ(profile.devices.size(), devices.size());
  size_t taken = 0;
  for (const DeviceMemory& device : profile.devices) taken += device.taken_bytes;
  EXPECT_GT(profile.weight_bytes, 0);
  EXPECT_GT(taken, profile.weight_bytes);
  EXPECT_EQ(profile.layout.groups.size(), 2);
}

TEST_P(Batches, AUsedSlotAndUsedBlocksLeaveNoTrace) {
  const Graph graph = hybrid_model();
  Harness harness(compiler(graph, options()), {tokens(50, kVocabulary)});
  const Table fresh = harness.run(0, 20);
  EXPECT_EQ(largest_difference(harness.run(0, 20), fresh), 0);
}

TEST_P(Batches, NotANumberInOneSequenceStaysThere) {
  Graph graph;
  const Value x = graph.add(op::Embed{matrix_of(
      2, 64, [](int row, int column) { return row == 0 ? 0.05F * static_cast<float>(column) : NAN; })});
  op::Experts moe{{3, {{weights(64, 64)}, {weights(64, 64)}, {weights(64, 64)}}}};
  const Value mixed =
      graph.add(moe, {x, graph.add(op::TopKRouter{2}, {graph.add(op::Columns{{0, 1, 2}}, {x})})});
  const int cache = graph.add_cache({1, 64});
  graph.add(op::KvWrite{cache}, {mixed, mixed});
  graph.add(op::Attention{cache}, {mixed});

  for (const bool float32 : {true, false}) {
    Harness harness(compiler(graph, options(float32)), {{0, 0, 0}, {1, 1, 1}});
    harness.step({{1, 3}, {0, 3}});
    EXPECT_LT(largest_difference(harness.logits(0), interpret(graph, {0, 0, 0})), 0.05) << float32;
  }
}

TEST_P(Batches, EachDeviceHoldsSomeLayers) {
  const ggml::Footprint footprint = ggml::footprint(hybrid_model(), {64, 4, 4, 256}, options());
  size_t total = 0;
  for (const ggml::DeviceUsage& usage : footprint.usage) total += usage.weight_bytes;
  for (const ggml::DeviceUsage& usage : footprint.usage) {
    EXPECT_GT(usage.weight_bytes, total / footprint.usage.size() * 2 / 3);
    EXPECT_GT(usage.stateful_layers, 0);
    EXPECT_GT(usage.working_bytes, 64 * kHidden * sizeof(float));
  }
}

TEST_P(Batches, AFaultyBatchIsAnException) {
  const Graph graph = hybrid_model();
  Harness harness(compiler(graph, options()), {{kVocabulary}});
  EXPECT_THROW(harness.step({{0, 1}}), std::out_of_range);
  const std::vector<BlockId> table = {1000};
  EXPECT_THROW(harness.runner().run({{0}, {{0, 1, 0, {table, table}}}, {0}}), std::out_of_range);
  EXPECT_THROW(harness.runner().copy_state(0, 1000), std::out_of_range);
}

SLUICE_ON_DEVICE(Batches);

}  // namespace
}  // namespace sluice::test
