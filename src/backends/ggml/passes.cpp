#include "backends/ggml/passes.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <span>
#include <utility>

namespace sluice::ggml {
namespace {

// A kernel reads the keys once for each tile of about this many rows.
constexpr int kTileRows = 16;
// Gathering reads each page and writes it.
constexpr int kGatherMoves = 2;

int divide_up(int value, int unit) { return (value + unit - 1) / unit; }

// Eight sizes to each doubling.
int padded_pages(int pages) {
  const int step = std::max(kPageStep, static_cast<int>(std::bit_floor(static_cast<unsigned>(pages)) / 8));
  return divide_up(pages, step) * step;
}

// An upper bound that does not waver as a window slides over the pages' borders.
int pages_read(const Run& run, int window) {
  const int all = run.end_entry();
  return padded_pages(window == 0 ? all : std::min(all, divide_up(window + run.rows - 1, kBlockTokens) + 1));
}

int widest_read(const Run& run, const PassLimits& limits) {
  int pages = kPageStep;
  for (const int window : limits.windows) pages = std::max(pages, pages_read(run, window));
  return pages;
}

int64_t cells(int64_t rows, int pages) { return rows * pages * kBlockTokens; }

int most_rows(const Run& run, const PassLimits& limits) {
  const int64_t fitting = limits.max_cells / cells(1, widest_read(run, limits));
  return static_cast<int>(std::clamp<int64_t>(fitting, 1, run.rows));
}

int most_sequences(int rows, int pages, const PassLimits& limits) {
  const int64_t fitting = std::min<int64_t>(kMaxLanePages / pages, limits.max_cells / cells(rows, pages));
  return static_cast<int>(std::clamp<int64_t>(fitting, 1, kMaxLaneSequences));
}

// Takes whichever way moves fewer bytes.
Reach choose_reach(const Pass& pass, int pool, const PassLimits& limits) {
  const int window = limits.windows[pool];
  Reach gather;
  int64_t gather_cost = 0;
  for (const Lane& lane : pass.shape.lanes) {
    const int pages = gather.gathered.emplace_back(pages_read(pass.runs[lane.first_run], window));
    gather_cost += int64_t{lane.sequences} * pages * (kGatherMoves + divide_up(lane.rows, kTileRows));
  }

  int lowest = INT_MAX;
  int highest = 0;
  for (const Run& run : pass.runs) {
    for (int entry = run.first_entry(window); entry < run.end_entry(); ++entry) {
      lowest = std::min(lowest, run.sequence->block_tables[pool][entry]);
      highest = std::max(highest, run.sequence->block_tables[pool][entry]);
    }
  }
  lowest -= lowest % kPageStep;
  const int pages = std::min(padded_pages(highest + 1 - lowest), limits.pool_pages[pool]);
  const bool is_cheaper = int64_t{pages} * divide_up(pass.shape.rows, kTileRows) <= gather_cost;
  if (!is_cheaper || cells(pass.shape.rows, pages) > limits.max_cells) return gather;
  return {.first_page = std::min(lowest, limits.pool_pages[pool] - pages), .pages = pages};
}

void pick_logit_rows(const StepInput& batch, Pass& pass) {
  std::vector<int> pass_rows(batch.tokens.size(), -1);
  int row = 0;
  for (const Run& run : pass.runs) {
    for (int offset = 0; offset < run.rows; ++offset) pass_rows[run.batch_row + offset] = row++;
  }
  for (int place = 0; place < std::ssize(batch.logit_rows); ++place) {
    if (pass_rows[batch.logit_rows[place]] < 0) continue;
    pass.logit_rows.push_back(pass_rows[batch.logit_rows[place]]);
    pass.logit_places.push_back(place);
  }
  pass.shape.logit_rows = static_cast<int>(pass.logit_rows.size());
}

// No two of the runs are of one sequence. A lane's first run is its longest.
void add_passes(std::vector<Run> runs, const PassLimits& limits, std::vector<Pass>& passes) {
  std::ranges::sort(runs, {}, [](const Run& run) { return std::pair(run.rows, -run.position); });
  passes.emplace_back();
  int64_t pass_cells = 0;
  for (auto first = runs.begin(); first != runs.end();) {
    const int pages = widest_read(*first, limits);
    const auto limit =
        first + std::min<ptrdiff_t>(most_sequences(first->rows, pages, limits), runs.end() - first);
    const auto end = std::find_if(first, limit, [&](const Run& run) {
      return run.rows != first->rows || 2 * widest_read(run, limits) < pages;
    });
    const auto sequences = static_cast<int>(end - first);
    const int64_t lane_cells = cells(int64_t{sequences} * first->rows, pages);
    if (passes.back().shape.lanes.size() == kMaxLanes ||
        (pass_cells > 0 && pass_cells + lane_cells > limits.max_cells)) {
      passes.emplace_back();
      pass_cells = 0;
    }
    Pass& pass = passes.back();
    pass.shape.lanes.push_back({static_cast<int>(pass.runs.size()), pass.shape.rows, sequences, first->rows});
    pass.shape.rows += sequences * first->rows;
    pass.runs.insert(pass.runs.end(), first, end);
    pass_cells += lane_cells;
    first = end;
  }
}

// `count` lanes, each of `sequences` like `run`.
Shape uniform_shape(int count, int sequences, const Run& run, const Limits& limits,
                    const PassLimits& pass_limits) {
  Shape shape{.rows = count * sequences * run.rows};
  shape.logit_rows = std::min(shape.rows, limits.max_logit_rows);
  for (int lane = 0; lane < count; ++lane)
    shape.lanes.push_back({lane * sequences, lane * sequences * run.rows, sequences, run.rows});
  for (const int window : pass_limits.windows)
    shape.reaches.push_back({.gathered = std::vector<int>(count, pages_read(run, window))});
  return shape;
}

}  // namespace

int Run::first_entry(int window) const {
  return window == 0 ? 0 : std::max(0, position + 1 - window) / kBlockTokens;
}

std::vector<Pass> plan_passes(const StepInput& batch, const PassLimits& limits) {
  std::vector<Run> left;
  left.reserve(batch.sequences.size());
  for (const StepSequence& sequence : batch.sequences)
    left.push_back({&sequence, sequence.first_row, sequence.position, sequence.rows});

  std::vector<Pass> passes;
  const auto is_done = [](const Run& run) { return run.rows == 0; };
  for (std::erase_if(left, is_done); !left.empty(); std::erase_if(left, is_done)) {
    std::vector<Run> pieces;
    for (Run& run : left) {
      const int rows = most_rows(run, limits);
      pieces.push_back({run.sequence, run.batch_row, run.position, rows});
      run = {run.sequence, run.batch_row + rows, run.position + rows, run.rows - rows};
    }
    add_passes(std::move(pieces), limits, passes);
  }
  for (Pass& pass : passes) {
    for (int pool = 0; pool < std::ssize(limits.windows); ++pool)
      pass.shape.reaches.push_back(choose_reach(pass, pool, limits));
    pick_logit_rows(batch, pass);
  }
  return passes;
}

std::vector<Shape> largest_shapes(const Limits& limits, const PassLimits& pass_limits) {
  const int rows = limits.max_batch_tokens;
  // The most rows, as deep as they stay in one pass, and the deepest rows.
  const auto depth = static_cast<int>(std::min<int64_t>(limits.max_context, pass_limits.max_cells / rows));
  const Run widest{.position = std::max(0, depth - rows), .rows = rows};
  Run deepest{.position = std::max(0, limits.max_context - rows), .rows = rows};
  deepest.rows = most_rows(deepest, pass_limits);
  deepest.position = std::max(0, limits.max_context - deepest.rows);

  const int sequences = std::min(limits.max_sequences, kMaxLaneSequences);
  const Run decoding{.position = std::min(limits.max_context, kMaxLanePages / sequences * kBlockTokens) - 1,
                     .rows = 1};
  const int full_lanes = std::min(kMaxLanes, divide_up(limits.max_sequences, sequences));
  return {uniform_shape(1, 1, widest, limits, pass_limits), uniform_shape(1, 1, deepest, limits, pass_limits),
          uniform_shape(full_lanes, sequences, decoding, limits, pass_limits),
          uniform_shape(kMaxLanes, 1, {.rows = 1}, limits, pass_limits)};
}

}  // namespace sluice::ggml
