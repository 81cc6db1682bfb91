// Tensor parallelism over any number of ranks, with threads for processes. tests/e2e/test_ranks.py runs real
// ones.
#include "distributed/mpi/tensor_parallel.h"

#include <gmock/gmock.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "backend/harness.h"
#include "graph/column_slice.h"
#include "graph/sharding.h"

namespace sluice::test {
namespace {

using enum Encoding::Codes;
using SubBlockScales = Encoding::SubBlockScales;

struct Mailboxes {
  std::mutex mutex;
  std::condition_variable filled;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> from_to;
};

class ThreadCommunicator final : public mpi::Communicator {
 public:
  ThreadCommunicator(Mailboxes& boxes, int rank, int ranks) : boxes_(boxes), rank_(rank), ranks_(ranks) {}

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }
  void set_timeout(double) override {}
  void close() override {}

  void exchange(std::span<const mpi::Send> sends, std::span<const mpi::Receive> receives) override {
    std::unique_lock lock(boxes_.mutex);
    for (const auto& [peer, bytes] : sends)
      boxes_.from_to[{rank_, peer}].emplace_back(bytes.begin(), bytes.end());
    boxes_.filled.notify_all();
    for (const auto& [peer, bytes] : receives) {
      auto& box = boxes_.from_to[{peer, rank_}];
      boxes_.filled.wait(lock, [&] { return !box.empty(); });
      ASSERT_EQ(box.front().size(), bytes.size());
      std::ranges::copy(box.front(), bytes.begin());
      box.pop_front();
    }
  }

 private:
  Mailboxes& boxes_;
  int rank_;
  int ranks_;
};

// It must outlive the harness that it compiles for.
class ThreadGroup {
 public:
  ThreadGroup(const Graph& graph, int ranks, bool expert_parallel = false)
      : config_{.graphs = {&graph},
                .precision = {.float32 = true},
                .pool = std::make_shared<ThreadPool>(1),
                .timeout_seconds = 1,
                .parallelism = {.expert_parallel = expert_parallel}},
        ranks_(ranks) {}

  Harness::Compile compiler() {
    return [this](Limits limits) {
      for (int rank = 1; rank < ranks_; ++rank) {
        workers_.emplace_back([this, rank] {
          ThreadCommunicator communicator(boxes_, rank, ranks_);
          mpi::run_worker(config_, communicator);
        });
      }
      const mpi::TensorParallelGroup group(config_, std::make_unique<ThreadCommunicator>(boxes_, 0, ranks_));
      const Graph& graph = *config_.graphs.front();
      EXPECT_THROW(group.profile(Graph(graph), limits), Unsupported);
      limits.blocks.resize(group.profile(graph, limits).layout.groups.size(), limits.blocks.front());
      return group.compile(graph, limits);
    };
  }

 private:
  mpi::TensorParallelConfig config_;
  int ranks_;
  Mailboxes boxes_;
  std::vector<std::jthread> workers_;
};

constexpr int kVocabulary = 50;
constexpr int kWidth = 96;
constexpr int kHead = 32;

class Ranks : public WithRandomWeights {
 protected:
  int ranks() const { return std::stoi(GetParam()); }

  Projection projection(int outputs, int inputs) { return {weights(outputs, inputs), normal(outputs, 0.3F)}; }
  Value linear(Value x, int outputs) { return graph_.add(op::Linear{projection(outputs, x.width)}, {x}); }
  Value add(Value a, Value b) { return graph_.add(op::Add{}, {a, b}); }

  // As act-order checkpoints have before a projection.
  Value shuffled(Value x) {
    std::vector<int> order = counting(x.width);
    std::ranges::shuffle(order, random_);
    return graph_.add(op::Columns{order}, {x});
  }

  Value attend(Value x, int cache, int heads) {
    Value queries = graph_.add(op::Norm{kHead, 1e-5F, normal(kHead)}, {linear(x, heads * kHead)});
    queries = graph_.add(op::Rope{kHead, 2}, {queries, graph_.add(op::RopeCosSin{{1, 0.1F}})});
    return graph_.add(op::Attention{cache, 0.2F, normal(heads)}, {queries});
  }

  int write_cache(Value x, int heads, int window = 0) {
    const int cache = graph_.add_cache({heads, kHead, window});
    graph_.add(op::KvWrite{cache}, {linear(x, heads * kHead), linear(x, heads * kHead)});
    return cache;
  }

  Value delta_net(Value x, int key_heads, int heads) {
    const Value qkv = linear(x, (2 * key_heads + heads) * kHead);
    const Value mixed = graph_.add(op::CausalConv{4, normal(4 * qkv.width, 0.5F)}, {qkv});
    const op::GatedDelta delta{key_heads,    heads, kHead, kHead, std::vector<float>(heads, 0.5F),
                               normal(heads)};
    return graph_.add(delta, {mixed, linear(x, heads), linear(x, heads)});
  }

  Value experts(Value x, int inner) {
    op::Experts moe;
    for (int i = 0; i < 4; ++i)
      moe.experts.push_back(
          {projection(inner, kWidth), projection(inner, kWidth), projection(kWidth, inner)});
    return graph_.add(moe, {x, graph_.add(op::TopKRouter{2}, {linear(x, 4)})});
  }

  // Few of its sizes divide by any count of ranks.
  void build_awkward_model(bool names_heads = false) {
    Value x = input(graph_, kVocabulary, kWidth);
    x = add(x, linear(attend(x, write_cache(x, 1, 20), 5), kWidth));
    const int shared = write_cache(x, 3);
    x = add(x, linear(attend(x, shared, 9), kWidth));
    const Value heads = delta_net(x, 2, 6);
    if (names_heads) graph_.add_output("heads", heads);
    x = add(x, linear(heads, kWidth));
    x = add(x, linear(shuffled(delta_net(x, 2, 4)), kWidth));
    x = add(x, experts(x, 160));
    x = add(x, linear(shuffled(graph_.add(op::Glu{}, {linear(x, 1), linear(x, 200)})), kWidth));
    x = add(x, linear(shuffled(attend(x, shared, 6)), kWidth));
    x = add(x, linear(attend(x, shared, 3), kWidth));
    graph_.add(op::Activate{Activation::kTanh}, {linear(x, kVocabulary)});
  }

  Graph graph_;
};

INSTANTIATE_TEST_SUITE_P(Threads, Ranks, testing::Values("2", "3", "5"));

TEST_P(Ranks, MatchTheInterpreter) {
  build_awkward_model();
  const std::vector<Token> sequence = tokens(50, kVocabulary);
  ThreadGroup group(graph_, ranks());
  EXPECT_LT(largest_difference(Harness(group.compiler(), {sequence}).run(0, 17), interpret(graph_, sequence)),
            3e-3);
}

// Five ranks are more than the experts, which are then sliced.
TEST_P(Ranks, MatchTheInterpreterWithWholeExperts) {
  build_awkward_model();
  const std::vector<Token> sequence = tokens(50, kVocabulary);
  ThreadGroup group(graph_, ranks(), true);
  Harness harness(group.compiler(), {sequence, sequence});
  EXPECT_LT(largest_difference(harness.run(0, 17), interpret(graph_, sequence)), 3e-3);
  EXPECT_EQ(largest_difference(harness.run(1, 1), harness.logits(0)), 0);
  const Graph shard = shard_graph(graph_, 0, ranks(), {}, {.expert_parallel = true}).graph;
  const Node& moe = *std::ranges::find_if(
      shard.nodes(), [](const Node& node) { return std::holds_alternative<op::Experts>(node.op); });
  EXPECT_EQ(std::get<op::Experts>(moe.op).experts.size(), ranks() > 4 ? 4 : 4 / ranks());
}

TEST_P(Ranks, DivideLatentAttentionMamba2AndChannelDecay) {
  constexpr int kHeads = 10;
  const auto by_heads = [&](Value x, int outputs) {
    op::GroupedLinear grouped;
    for (int head = 0; head < kHeads; ++head) grouped.groups.push_back({weights(outputs, x.width / kHeads)});
    return graph_.add(grouped, {x});
  };
  Value x = input(graph_, kVocabulary, kWidth);
  const int cache =
      graph_.add_cache({.heads = 1, .head_dim = 24, .value_dim = 16, .values = KvCache::Values::kInKeys});
  graph_.add(op::KvWrite{cache}, {graph_.add(op::Concat{}, {linear(x, 16), linear(x, 8)})});
  const Value queries =
      graph_.add(op::Concat{kHeads}, {by_heads(linear(x, kHeads * kHead), 16), linear(x, kHeads * 8)});
  x = add(x, linear(by_heads(graph_.add(op::Attention{cache, 0.2F}, {queries}), kHead), kWidth));
  const std::vector<float> rates(kHeads, 0.5F);
  const op::SelectiveScan scan{kHeads, kHead, 5, 4, rates, normal(kHeads), normal(kHeads)};
  const Value scanned = graph_.add(scan, {linear(x, kHeads * kHead + 40), linear(x, kHeads)});
  x = add(x, linear(graph_.add(op::Norm{2 * kHead, 1e-5F}, {scanned}), kWidth));
  const op::SelectiveScan one_group{kHeads, kHead, 1, 4, rates, normal(kHeads), normal(kHeads)};
  const Value all_heads = graph_.add(one_group, {linear(x, kHeads * kHead + 8), linear(x, kHeads)});
  x = add(x, linear(graph_.add(op::Norm{all_heads.width, 1e-5F}, {all_heads}), kWidth));
  const Value qkv =
      graph_.add(op::Concat{}, {linear(x, kHeads * 8), linear(x, kHeads * 8), linear(x, kHeads * kHead)});
  const op::GatedDelta delta{kHeads, kHeads, 8, kHead, rates, normal(kHeads * 8), true};
  x = add(x, linear(graph_.add(delta, {qkv, linear(x, kHeads * 8), linear(x, kHeads)}), kWidth));
  linear(x, kVocabulary);

  const std::vector<Token> sequence = tokens(40, kVocabulary);
  ThreadGroup group(graph_, ranks());
  EXPECT_LT(largest_difference(Harness(group.compiler(), {sequence}).run(0, 17), interpret(graph_, sequence)),
            3e-3);
  for (int rank = 0; rank < ranks(); ++rank)
    EXPECT_LT(layer_weight_count(shard_graph(graph_, rank, ranks(), {}).graph),
              1.25 * layer_weight_count(graph_) / ranks());
}

TEST_P(Ranks, KeepTheOptionalAttributesOfOps) {
  Value x = input(graph_, kVocabulary, kWidth);
  const int cache = graph_.add_cache({3, kHead, 20, 16, true});
  graph_.add(op::KvWrite{cache}, {linear(x, 3 * kHead), linear(x, 3 * 16)});
  const Value queries = graph_.add(op::PositionScale{0.5F, 8}, {linear(x, 12 * kHead)});
  const Value heads = graph_.add(op::Attention{cache, 0.2F, normal(12), 2}, {queries});
  x = add(x, linear(graph_.add(op::Glu{{Activation::kSoftplus}}, {linear(x, 12), heads}), kWidth));
  const Value mixed = graph_.add(
      op::CausalConv{3, normal(3 * 160, 0.3F), normal(160), Activation::kIdentity, 2}, {linear(x, 160)});
  x = add(x, linear(graph_.add(op::Affine{normal(160, 0.3F), normal(160)}, {mixed}), kWidth));
  op::Experts moe{.gating = {Activation::kRelu2}, .weight_on_input = true};
  for (int i = 0; i < 4; ++i) moe.experts.push_back({{}, {weights(160, kWidth)}, {weights(kWidth, 160)}});
  const op::TopKRouter router{
      .top_k = 2, .scoring = op::TopKRouter::Scoring::kSigmoid, .correction_bias = normal(4)};
  linear(graph_.add(moe, {x, graph_.add(router, {linear(x, 4)})}), kVocabulary);

  const std::vector<Token> sequence = tokens(50, kVocabulary);
  ThreadGroup group(graph_, ranks());
  EXPECT_LT(largest_difference(Harness(group.compiler(), {sequence}).run(0, 17), interpret(graph_, sequence)),
            3e-3);
}

// The whole sequence is long enough for the reduce-scatter, and the steps are not.
TEST_P(Ranks, GiveTheSameBitsInAnyBatchAndAfterMovingTheCache) {
  build_awkward_model();
  const std::vector<Token> sequence = tokens(100, kVocabulary);
  ThreadGroup group(graph_, ranks());
  Harness harness(group.compiler(), {sequence, sequence, sequence});
  for (int step = 0; step < 4; ++step) {
    harness.step({{0, 25}, {1, 25}});
    harness.relocate(step % 2);
  }
  EXPECT_EQ(largest_difference(harness.logits(0), harness.run(2, 100)), 0);
  EXPECT_EQ(largest_difference(harness.logits(1), harness.logits(2)), 0);
}

// Without its name, each rank would compute only some of these heads.
TEST_P(Ranks, GiveAllOfANamedOutput) {
  build_awkward_model(true);
  const std::vector<Token> sequence = tokens(20, kVocabulary);
  ThreadGroup group(graph_, ranks());
  Harness harness(group.compiler(), {sequence});
  EXPECT_LT(largest_difference(harness.run(0, 7), interpret(graph_, sequence)), 3e-3);
  harness.read_instead("heads");
  EXPECT_LT(largest_difference(harness.run(0, 7), interpret(up_to_output(graph_, "heads"), sequence)), 3e-3);
}

TEST_P(Ranks, OutliveAFaultyBatch) {
  build_awkward_model();
  ThreadGroup group(graph_, ranks());
  Harness harness(group.compiler(), {{1, 2}, {1, kVocabulary}});
  const Table before = harness.run(0, 2);
  EXPECT_THROW(harness.run(1, 2), std::out_of_range);
  EXPECT_THROW(harness.runner().copy_state(0, 99), std::out_of_range);
  EXPECT_EQ(largest_difference(harness.run(0, 2), before), 0);
}

TEST_P(Ranks, TakeTurnsAtTheLargerShard) {
  Value x = input(graph_, kVocabulary, kWidth);
  for (int layer = 0; layer < ranks(); ++layer) x = add(x, linear(linear(x, 7 * 32), kWidth));
  linear(x, kVocabulary);
  for (int rank = 0; rank < ranks(); ++rank)
    EXPECT_EQ(layer_weight_count(shard_graph(graph_, rank, ranks(), {}).graph), 2 * 7 * 32 * kWidth);
}

TEST_P(Ranks, RefuseAnUnknownOpByName) {
  linear(graph_.add(op::AllReduce{}, {input(graph_, kVocabulary, kWidth)}), kVocabulary);
  EXPECT_THAT(
      [&] { shard_graph(graph_, 0, ranks(), {}); },
      testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("AllReduce op cannot be divided")));
}

TEST_P(Ranks, SliceEveryEncodingWithoutLoss) {
  constexpr int kColumns = 1300;
  for (const Encoding& encoding : {Encoding{kBF16},
                                   {.codes = kE4M3, .group_size = kColumns},
                                   {.codes = kUint8, .zero = 128, .group_size = 48, .offsets = true},
                                   {kUint4, 0, 256, true, SubBlockScales::kInt8, 32, true},
                                   {kFp4, 0, kColumns, false, SubBlockScales::kE4M3, 16, false}}) {
    const MatrixPtr whole = weights(3, kColumns, encoding);
    std::vector<double> joined;
    for (int rank = 0; rank < ranks(); ++rank) {
      const auto [first, count] = shard_range(kColumns, column_alignment(*whole), rank, ranks());
      std::ranges::copy(matrix_row(*slice_columns(whole, first, count), 2), std::back_inserter(joined));
    }
    EXPECT_EQ(joined, matrix_row(*whole, 2));
  }
}

}  // namespace
}  // namespace sluice::test
