// How batches are laid out for ggml. This needs no ggml.
#include "backends/ggml/micro_batches.h"

#include <gtest/gtest.h>

#include <utility>

namespace sluice::ggml {
namespace {

constexpr int kPoolBlocks = 1 << 16;
const MicroBatchLimits kLimits{{0}, {kPoolBlocks}, int64_t{1} << 26};

class MicroBatches : public testing::Test {
 protected:
  // Its blocks are every `spread`th of those that follow the last sequence's.
  void add(int position, int rows, int spread = 1) {
    std::vector<BlockId> table;
    for (int at = 0; at < position + rows; at += kBlockTokens)
      table.push_back((next_block_ += spread) - spread);
    batch_.sequences.push_back({static_cast<int>(batch_.tokens.size()), rows, position, {table}});
    batch_.tokens.resize(batch_.tokens.size() + rows);
    batch_.logit_rows.push_back(static_cast<int>(batch_.tokens.size()) - 1);
  }

  Shape decoding(int sequences, int length, int spread = 1) {
    batch_ = {};
    next_block_ = 0;
    for (int i = 0; i < sequences; ++i) add(length - 1, 1, spread);
    const std::vector<MicroBatch> micro_batches = plan_micro_batches(batch_, kLimits);
    EXPECT_EQ(micro_batches.size(), 1);
    return micro_batches.front().shape;
  }

  StepInput batch_;

  BlockId next_block_ = 0;
};

TEST_F(MicroBatches, ACompactPoolIsReadInPlace) {
  EXPECT_EQ(decoding(4, 32768).kv_access[0], (KvAccess{0, 4096}));
  EXPECT_EQ(decoding(32, 2048).kv_access[0], (KvAccess{0, 2048}));
}

TEST_F(MicroBatches, ScatteredBlocksAreGathered) {
  EXPECT_EQ(decoding(4, 32768, 4).kv_access[0].gathered, (std::vector{1024, 1024}));
  EXPECT_EQ(decoding(32, 2048, 2).kv_access[0].gathered, (std::vector{64}));
}

TEST_F(MicroBatches, ShortSequencesAreNotPaddedToALongOne) {
  add(2047, 1, 8);
  add(32767, 1, 8);
  add(1500, 1, 8);
  const Shape shape = plan_micro_batches(batch_, kLimits).front().shape;
  EXPECT_EQ(shape.buckets, (std::vector<Bucket>{{0, 0, 1, 1}, {1, 1, 2, 1}}));
  EXPECT_EQ(shape.kv_access[0].gathered, (std::vector{1024, 64}));
}

TEST_F(MicroBatches, TheShapeSeldomChangesWhileSequencesDecode) {
  for (const int spread : {1, 8}) {
    int changes = 0;
    Shape last = decoding(4, 2049, spread);
    for (int length = 2050; length <= 4096; ++length) {
      const Shape shape = decoding(4, length, spread);
      changes += std::exchange(last, shape) != shape ? 1 : 0;
    }
    EXPECT_LE(changes, 8) << spread;
  }
}

TEST_F(MicroBatches, ADeepChunkIsCutInOrderAndEveryLogitIsFetchedOnce) {
  add(500000, 400);
  add(10, 1);
  int next_position = 500000;
  std::vector<int> places;
  const std::vector<MicroBatch> micro_batches = plan_micro_batches(batch_, kLimits);
  for (const MicroBatch& micro_batch : micro_batches) {
    int64_t cells = 0;
    for (const auto& chunk : micro_batch.chunks) {
      cells += int64_t{chunk.rows} * (chunk.position + chunk.rows);
      if (chunk.position > 10)
        EXPECT_EQ(std::exchange(next_position, chunk.position + chunk.rows), chunk.position);
    }
    EXPECT_LE(cells, kLimits.max_cells);
    places.insert(places.end(), micro_batch.logit_indices.begin(), micro_batch.logit_indices.end());
  }
  EXPECT_EQ(next_position, 500400);
  EXPECT_EQ(places, (std::vector{1, 0}));
}

}  // namespace
}  // namespace sluice::ggml
