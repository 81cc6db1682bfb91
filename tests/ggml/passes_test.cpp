// How batches are laid out for ggml. This needs no ggml.
#include "backends/ggml/passes.h"

#include <gtest/gtest.h>

#include <deque>
#include <utility>

namespace sluice::ggml {
namespace {

constexpr int kPoolPages = 1 << 16;
const PassLimits kLimits{{0}, {kPoolPages}, int64_t{1} << 26};

class Passes : public testing::Test {
 protected:
  // Its pages are every `spread`th of those that follow the last sequence's.
  void add(int position, int rows, int spread = 1) {
    std::vector<BlockId>& table = tables_.emplace_back();
    for (int at = 0; at < position + rows; at += kBlockTokens)
      table.push_back((next_page_ += spread) - spread);
    batch_.sequences.push_back({static_cast<int>(batch_.tokens.size()), rows, position, {table}});
    batch_.tokens.resize(batch_.tokens.size() + rows);
    batch_.logit_rows.push_back(static_cast<int>(batch_.tokens.size()) - 1);
  }

  Shape decoding(int sequences, int length, int spread = 1) {
    batch_ = {};
    next_page_ = 0;
    for (int i = 0; i < sequences; ++i) add(length - 1, 1, spread);
    const std::vector<Pass> passes = plan_passes(batch_, kLimits);
    EXPECT_EQ(passes.size(), 1);
    return passes.front().shape;
  }

  StepInput batch_;
  std::deque<std::vector<BlockId>> tables_;
  BlockId next_page_ = 0;
};

TEST_F(Passes, ACompactPoolIsReadInPlace) {
  EXPECT_EQ(decoding(4, 32768).reaches[0], (Reach{0, 4096}));
  EXPECT_EQ(decoding(32, 2048).reaches[0], (Reach{0, 2048}));
}

TEST_F(Passes, ScatteredPagesAreGathered) {
  EXPECT_EQ(decoding(4, 32768, 4).reaches[0].gathered, (std::vector{1024, 1024}));
  EXPECT_EQ(decoding(32, 2048, 2).reaches[0].gathered, (std::vector{64}));
}

TEST_F(Passes, ShortSequencesAreNotPaddedToALongOne) {
  add(2047, 1, 8);
  add(32767, 1, 8);
  add(1500, 1, 8);
  const Shape shape = plan_passes(batch_, kLimits).front().shape;
  EXPECT_EQ(shape.lanes, (std::vector<Lane>{{0, 0, 1, 1}, {1, 1, 2, 1}}));
  EXPECT_EQ(shape.reaches[0].gathered, (std::vector{1024, 64}));
}

TEST_F(Passes, TheShapeSeldomChangesWhileSequencesDecode) {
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

TEST_F(Passes, ADeepChunkIsCutInOrderAndEveryLogitIsFetchedOnce) {
  add(500000, 400);
  add(10, 1);
  int next_position = 500000;
  std::vector<int> places;
  const std::vector<Pass> passes = plan_passes(batch_, kLimits);
  for (const Pass& pass : passes) {
    int64_t cells = 0;
    for (const auto& run : pass.runs) {
      cells += int64_t{run.rows} * (run.position + run.rows);
      if (run.position > 10) EXPECT_EQ(std::exchange(next_position, run.position + run.rows), run.position);
    }
    EXPECT_LE(cells, kLimits.max_cells);
    places.insert(places.end(), pass.logit_places.begin(), pass.logit_places.end());
  }
  EXPECT_EQ(next_position, 500400);
  EXPECT_EQ(places, (std::vector{1, 0}));
}

}  // namespace
}  // namespace sluice::ggml
