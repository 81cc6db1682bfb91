// Divides fused row-wise ops among threads: by rows, and where those are few, by heads or columns too.
#include <numeric>

#include "backends/cpu/stages/rowwise.h"

namespace sluice::cpu {
namespace {

// Whether `test` holds for any two accesses to the same memory, of which one writes.
template <typename Test>
bool any_overlap(const RowOp& one, const RowOp& other, Test test) {
  for (const RowOp::Access& a : one.accesses) {
    for (const RowOp::Access& b : other.accesses) {
      if (a.buffer->data == b.buffer->data && (a.writes || b.writes) && test(a, b)) return true;
    }
  }
  return false;
}

bool depend(const RowOp& one, const RowOp& other) {
  return any_overlap(one, other, [](const auto&, const auto&) { return true; });
}

// A slice would touch another's bytes. Values of different widths may reuse one buffer.
bool cross_slices(const RowOp& one, const RowOp& other) {
  return any_overlap(one, other, [](const RowOp::Access& a, const RowOp::Access& b) {
    return a.bytes != b.bytes || !a.is_sliced || !b.is_sliced;
  });
}

}  // namespace

RowOp::RowOp(RowFunction function)
    : run([whole = std::move(function)](int index, const Row& row, Slice, int worker) {
        whole(index, row, worker);
      }) {}

// It waits for the first step, since which buffers share memory is decided after all stages are made.
void RowwiseStage::find_chains() {
  std::vector<size_t> labels(ops_.size());
  std::iota(labels.begin(), labels.end(), 0);
  for (size_t op = 0; op < ops_.size(); ++op) {
    for (size_t earlier = 0; earlier < op; ++earlier) {
      const size_t from = labels[op];
      const size_t to = labels[earlier];
      if (depend(ops_[earlier], ops_[op])) std::ranges::replace(labels, from, to);
    }
  }
  chains_.resize(ops_.size());
  for (size_t index = 0; index < ops_.size(); ++index) {
    const RowOp& op = ops_[index];
    Chain& chain = chains_[labels[index]];
    chain.ops.push_back(&op);
    const bool crosses =
        std::ranges::any_of(chain.ops, [&](const RowOp* own) { return cross_slices(*own, op); });
    chain.parts = crosses ? 1 : std::gcd(chain.parts, op.parts);
    chain.writes_kv = chain.writes_kv || op.scattered_bytes > 0;
    chain.bytes += op.scattered_bytes;
    for (const RowOp::Access& access : op.accesses) chain.bytes += access.bytes;
  }
  std::erase_if(chains_, [](const Chain& chain) { return chain.ops.empty(); });
  for (const Chain& chain : chains_) row_bytes_ += chain.bytes;
}

// A cache line of a KV block holds one head's keys for many positions, so one thread writes them all.
void RowwiseStage::find_kv_blocks(std::span<const Row> rows) {
  block_starts_.assign(1, 0);
  for (int index = 1; index < std::ssize(rows); ++index) {
    if (rows[index].sequence != rows[index - 1].sequence || rows[index].position % kBlockTokens == 0)
      block_starts_.push_back(index);
  }
  block_starts_.push_back(static_cast<int>(rows.size()));
}

void RowwiseStage::run_item(const Chain& chain, int item, std::span<const Row> rows, int worker) const {
  const auto start = [&](size_t run) {
    return chain.writes_kv ? block_starts_[run] : static_cast<int>(rows.size() * run / chain.runs);
  };
  const Slice slice = Slice::of(item % chain.slices, chain.slices, chain.parts);
  const int run = item / chain.slices;
  for (int index = start(run), end = start(run + 1); index < end; ++index) {
    for (const RowOp* op : chain.ops) op->run(index, rows[index], slice, worker);
  }
}

void RowwiseStage::run(const StepInput&, std::span<const Row> rows) {
  if (chains_.empty()) find_chains();
  const int count = static_cast<int>(rows.size());
  const int wanted = useful_items(row_bytes_ * count, workspace_.pool.size());
  if (wanted == 1) {
    for (int index = 0; index < count; ++index) {
      for (const RowOp& op : ops_) op.run(index, rows[index], {}, 0);
    }
    return;
  }

  if (std::ranges::any_of(chains_, &Chain::writes_kv)) find_kv_blocks(rows);
  int items = 0;
  for (Chain& chain : chains_) {
    const int own = static_cast<int>(divide_up(wanted * chain.bytes, row_bytes_));
    chain.runs = chain.writes_kv ? static_cast<int>(block_starts_.size()) - 1 : std::min(count, own);
    chain.slices = std::min(chain.parts, divide_up(own, chain.runs));
    items += chain.runs * chain.slices;
  }
  workspace_.pool.run_each(items, [&](int item, int worker) {
    const Chain* chain = chains_.data();
    for (; item >= chain->runs * chain->slices; ++chain) item -= chain->runs * chain->slices;
    run_item(*chain, item, rows, worker);
  });
}

}  // namespace sluice::cpu
