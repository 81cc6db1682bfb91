// With many threads, stages split rows, heads and contexts. The bits must be those of one thread.
#include <gmock/gmock.h>

#include <algorithm>

#include "backend/harness.h"

namespace sluice::test {
namespace {

using enum Encoding::Codes;

constexpr int kVocabulary = 40;
constexpr Encoding kInt8{.codes = kUint8, .zero = 128, .group_size = 32};

// Runs items backwards, so that one which needs an earlier one's result gets it wrong every time.
class Backwards final : public ThreadPool::Recorder {
 public:
  void run(const ThreadPool::Job& job) override {
    counts.push_back(job.count);
    for (int item = job.count; item-- > 0;) job.call(job.body, item, item + 1, 0);
  }

  std::vector<int> counts;
};

class ManyCores : public OnEachInstructionSet {
 protected:
  Value linear(Value x, int width, const Encoding& encoding = kInt8) {
    return graph_.add(op::Linear{{weights(width, x.width, encoding), normal(width)}}, {x});
  }

  Value attention(Value queries, Value keys, int kv_heads, int head_dim, int window = 0) {
    const int cache = graph_.add_cache({kv_heads, head_dim, window});
    graph_.add(op::KvWrite{cache}, {keys, keys});
    return graph_.add(op::Attention{cache, 0.2F, normal(queries.width / head_dim)}, {queries});
  }

  Table run_on(const std::shared_ptr<ThreadPool>& pool, const std::vector<Token>& sequence, int chunk) {
    const cpu::CpuBackend backend({}, pool, GetParam());
    const auto compile = [&](Limits limits) {
      limits.blocks.resize(backend.profile(graph_, limits).layout.groups.size(), limits.blocks.front());
      return backend.compile(graph_, limits);
    };
    return Harness(compile, {sequence}).run(0, chunk);
  }

  // Returns the item count of each job that 32 threads get. Real threads, on three uneven nodes, must agree.
  std::vector<int> jobs(int length, int chunk) {
    const std::vector<Token> sequence = tokens(length, kVocabulary);
    const Table alone = run_on(std::make_shared<ThreadPool>(1), sequence, length);
    const ThreadPlacement nodes{
        {{.node = 0}, {.node = 0}, {.node = 1, .speed = 1}, {.node = 2}, {.node = 2}}};
    EXPECT_EQ(largest_difference(run_on(std::make_shared<ThreadPool>(nodes), sequence, chunk), alone), 0);

    Backwards recorder;
    const auto pool = std::make_shared<ThreadPool>(1);
    pool->record(&recorder, 32);
    EXPECT_EQ(largest_difference(run_on(pool, sequence, chunk), alone), 0);
    return recorder.counts;
  }

  static auto has_job_of(int items) { return testing::Contains(testing::Ge(items)); }

  Graph graph_;
};

TEST_P(ManyCores, OneRowIsSplitByColumns) {
  const Value x = input(graph_, kVocabulary, 32);
  const Value gate = linear(x, 8192);
  const Value up = linear(x, 8192);
  const Value gated = graph_.add(op::Glu{}, {graph_.add(op::Scale{0.5F}, {gate}), up});
  const Value normed = graph_.add(op::Norm{128, 1e-5F, normal(128)}, {graph_.add(op::Activate{}, {gated})});
  linear(graph_.add(op::Clamp{-1, 1}, {graph_.add(op::Add{}, {normed, up})}), 8);
  EXPECT_THAT(jobs(2, 1), testing::Contains(testing::AllOf(testing::Ge(32), testing::Le(8192 / 128))));
}

// The two widths have one stride, so a slice of the last result overlaps the next slice of the first input.
TEST_P(ManyCores, SlicesDoNotCrossInAReusedBuffer) {
  const Value angles = graph_.add(op::RopeCosSin{{1, 0.1F}});
  const Value x = input(graph_, kVocabulary, 32);
  const Value first = linear(x, 8192);
  const Value second = linear(x, 8208);
  const Value turned = graph_.add(op::Rope{16, 2}, {first, angles});
  const Value other = graph_.add(op::Rope{18, 2}, {second, angles});
  graph_.add(op::Concat{}, {linear(turned, 8, {}), linear(other, 8, {})});
  jobs(2, 1);
}

TEST_P(ManyCores, QueriesAndKeysAreSplitByHeads) {
  const Value angles = graph_.add(op::RopeCosSin{{1, 0.1F, 0.01F}});
  const Value x = input(graph_, kVocabulary, 32);
  const Value queries = linear(x, 16 * 64);
  const Value keys = linear(x, 8 * 64);
  const auto turned = [&](Value heads) {
    return graph_.add(op::Rope{64, 3}, {graph_.add(op::Norm{64, 1e-5F, normal(64)}, {heads}), angles});
  };
  const Value turned_keys = turned(keys);
  linear(attention(turned(queries), turned_keys, 8, 64, 24), 8);
  jobs(3, 1);
  jobs(70, 45);
}

TEST_P(ManyCores, AShortPromptsAttentionHasAnItemForEachRow) {
  attention(input(graph_, kVocabulary, 64), input(graph_, kVocabulary, 32), 2, 16);
  EXPECT_THAT(jobs(16, 16), has_job_of(32));
}

// The partitions' softmaxes fill the shared memory in the middle of a tile.
TEST_P(ManyCores, ALongContextIsSplitHoweverManyPartitionsItHas) {
  const int cache = graph_.add_cache({1, 16, 0, 16});
  const Value keys = input(graph_, kVocabulary, 16);
  graph_.add(op::KvWrite{cache}, {keys, keys});
  graph_.add(op::Attention{cache, 0.3F, normal(240)}, {input(graph_, kVocabulary, 240 * 16)});
  const std::vector<Token> sequence = tokens(9000, kVocabulary);
  const auto last_rows = [&](const std::shared_ptr<ThreadPool>& pool) {
    StepInput step{.tokens = sequence, .sequences = {{0, 9000, 0, {counting(282)}}}};
    for (int row = 8984; row < 9000; ++row) step.logit_rows.push_back(row);
    const auto runner = cpu::CpuBackend({}, pool, GetParam()).compile(graph_, {9000, 1, 16, 9000, {282}, 1});
    const std::span<const float> values = runner->read_output(runner->forward(step), kMainOutput);
    return Table{{values.begin(), values.end()}};
  };
  Backwards recorder;
  const auto pool = std::make_shared<ThreadPool>(1);
  const Table alone = last_rows(pool);
  pool->record(&recorder, 32);
  EXPECT_EQ(largest_difference(last_rows(pool), alone), 0);
  // After the job that writes the cache, attention and merging take turns. Each row has 16 + 8 + 1
  // partitions.
  ASSERT_THAT(recorder.counts, testing::SizeIs(testing::Ge(5)));
  EXPECT_EQ(recorder.counts.end()[-4] + recorder.counts.end()[-2], 16 * 25);
}

TEST_P(ManyCores, RecurrentHeadsAreSplitByColumns) {
  const Value x = input(graph_, kVocabulary, 32);
  const Value qkv = graph_.add(op::CausalConv{4, normal(4 * 288)}, {linear(x, 288)});
  const op::GatedDelta delta{1, 2, 16, 128, {0.1F, 1}, normal(2)};
  const Value first = graph_.add(delta, {qkv, linear(x, 2, {}), linear(x, 2, {})});
  const op::SelectiveScan scan{2, 128, 1, 16, {0.1F, 1}, normal(2), normal(2)};
  graph_.add(op::Concat{}, {first, graph_.add(scan, {qkv, linear(x, 2, {})})});
  EXPECT_THAT(jobs(9, 5), testing::Contains(2 * 4).Times(testing::Ge(4)));
}

TEST_P(ManyCores, OneRowsExpertsAreSplitByColumns) {
  const Value x = input(graph_, kVocabulary, 2560);
  const Value small = linear(x, 32);
  op::Experts moe;
  for (int i = 0; i < 5; ++i)
    moe.experts.push_back(
        {{weights(1024, 32, kInt8)}, {weights(1024, 32, kInt8)}, {weights(32, 1024, kInt8)}});
  const Value route = graph_.add(op::TopKRouter{4}, {linear(x, 5, {})});
  op::Experts wide;
  for (int i = 0; i < 5; ++i)
    wide.experts.push_back(
        {{weights(32, 2560, kInt8)}, {weights(32, 2560, kInt8)}, {weights(2560, 32, kInt8)}});
  graph_.add(op::Concat{}, {graph_.add(moe, {small, route}), graph_.add(wide, {x, route})});
  EXPECT_THAT(jobs(2, 1), testing::IsSupersetOf({4 * 3, 6}));
}

SLUICE_ON_EACH_INSTRUCTION_SET(ManyCores);

}  // namespace
}  // namespace sluice::test
