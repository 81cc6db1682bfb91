// Teams of any size, with threads for processes. tests/e2e/test_ranks.py runs real ones.
#include "distributed/mpi/team.h"

#include <gmock/gmock.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "backend/harness.h"
#include "distributed/mpi/column_slice.h"
#include "distributed/mpi/sharding.h"

namespace sluice::test {
namespace {

using enum Encoding::Codes;
using Factors = Encoding::Factors;

struct Mailboxes {
  std::mutex mutex;
  std::condition_variable filled;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> from_to;
};

class ThreadLink final : public mpi::Communicator {
 public:
  ThreadLink(Mailboxes& boxes, int rank, int ranks) : boxes_(boxes), rank_(rank), ranks_(ranks) {}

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

// It must outlive the runner that it compiles for.
class ThreadTeam {
 public:
  ThreadTeam(const Graph& graph, int ranks)
      : setup_{.graphs = {&graph}, .options = {.threads = 1, .float32 = true}, .timeout_seconds = 1},
        ranks_(ranks) {}

  Runner::Compile compiler() {
    return [this](Limits limits) {
      for (int rank = 1; rank < ranks_; ++rank) {
        followers_.emplace_back([this, rank] {
          ThreadLink link(boxes_, rank, ranks_);
          mpi::follow(link, setup_);
        });
      }
      const mpi::TensorParallelGroup team(std::make_unique<ThreadLink>(boxes_, 0, ranks_), setup_);
      limits.blocks.resize(team.cache_layout(0).groups.size(), limits.blocks.front());
      return team.compile(0, limits);
    };
  }

 private:
  mpi::Setup setup_;
  int ranks_;
  Mailboxes boxes_;
  std::vector<std::jthread> followers_;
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
    op::Experts mixture;
    for (int i = 0; i < 4; ++i)
      mixture.experts.push_back(
          {projection(inner, kWidth), projection(inner, kWidth), projection(kWidth, inner)});
    return graph_.add(mixture, {x, graph_.add(op::TopKRouter{2}, {linear(x, 4)})});
  }

  // Few of its sizes divide by any count of ranks.
  void build_awkward_model() {
    Value x = input(graph_, kVocabulary, kWidth);
    x = add(x, linear(attend(x, write_cache(x, 1, 20), 5), kWidth));
    const int shared = write_cache(x, 3);
    x = add(x, linear(attend(x, shared, 9), kWidth));
    x = add(x, linear(delta_net(x, 2, 6), kWidth));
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
  ThreadTeam team(graph_, ranks());
  EXPECT_LT(largest_difference(Runner(team.compiler(), {sequence}).run(0, 17), interpret(graph_, sequence)),
            3e-3);
}

// The whole sequence is long enough for the sum in parts, and the steps are not.
TEST_P(Ranks, GiveTheSameBitsInAnyBatchAndAfterMovingTheCache) {
  build_awkward_model();
  const std::vector<Token> sequence = tokens(100, kVocabulary);
  ThreadTeam team(graph_, ranks());
  Runner runner(team.compiler(), {sequence, sequence, sequence});
  for (int step = 0; step < 4; ++step) {
    runner.step({{0, 25}, {1, 25}});
    runner.relocate(step % 2);
  }
  EXPECT_EQ(largest_difference(runner.logits(0), runner.run(2, 100)), 0);
  EXPECT_EQ(largest_difference(runner.logits(1), runner.logits(2)), 0);
}

TEST_P(Ranks, OutliveAFaultyBatch) {
  build_awkward_model();
  ThreadTeam team(graph_, ranks());
  Runner runner(team.compiler(), {{1, 2}, {1, kVocabulary}});
  const Table before = runner.run(0, 2);
  EXPECT_THROW(runner.run(1, 2), std::out_of_range);
  EXPECT_THROW(runner.program().copy_state(0, 99), std::out_of_range);
  EXPECT_EQ(largest_difference(runner.run(0, 2), before), 0);
}

TEST_P(Ranks, TakeTurnsAtTheLargerShare) {
  Value x = input(graph_, kVocabulary, kWidth);
  for (int layer = 0; layer < ranks(); ++layer) x = add(x, linear(linear(x, 7 * 32), kWidth));
  linear(x, kVocabulary);
  for (int rank = 0; rank < ranks(); ++rank)
    EXPECT_EQ(mpi::layer_weight_count(mpi::shard(graph_, rank, ranks(), {})), 2 * 7 * 32 * kWidth);
}

TEST_P(Ranks, RefuseAnUnknownOpByName) {
  linear(graph_.add(op::AllReduce{}, {input(graph_, kVocabulary, kWidth)}), kVocabulary);
  EXPECT_THAT(
      [&] { mpi::shard(graph_, 0, ranks(), {}); },
      testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("AllReduce op cannot be divided")));
}

TEST_P(Ranks, SliceEveryEncodingWithoutLoss) {
  constexpr int kColumns = 1300;
  for (const Encoding& encoding : {Encoding{kBF16},
                                   {.codes = kE4M3, .span = kColumns},
                                   {.codes = kUint8, .zero = 128, .span = 48, .offsets = true},
                                   {kUint4, 0, 256, true, Factors::kInt8, 32, true},
                                   {kFp4, 0, kColumns, false, Factors::kE4M3, 16, false}}) {
    const MatrixPtr whole = weights(3, kColumns, encoding);
    std::vector<double> joined;
    for (int rank = 0; rank < ranks(); ++rank) {
      const auto [first, count] = mpi::share_of(kColumns, mpi::column_unit(*whole), rank, ranks());
      std::ranges::copy(matrix_row(*mpi::slice_columns(whole, first, count), 2), std::back_inserter(joined));
    }
    EXPECT_EQ(joined, matrix_row(*whole, 2));
  }
}

}  // namespace
}  // namespace sluice::test
