#include "backends/cpu/weights.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>
#include <utility>

#include "graph/op_info.h"

namespace sluice::cpu {
namespace {

// The work item of packing: large enough that two threads seldom wait on the same huge page being zeroed.
constexpr size_t kWorkItemBytes = size_t{8} << 20;

// Calls body(first, size) over pieces of [0, bytes), on all threads.
template <typename Body>
void for_pieces(ThreadPool& pool, size_t bytes, const Body& body) {
  pool.run(static_cast<int>(divide_up(bytes, kWorkItemBytes)), {.most = 8}, [&](int first, int end, int) {
    body(first * kWorkItemBytes, std::min(end * kWorkItemBytes, bytes) - first * kWorkItemBytes);
  });
}

MatrixPtr rows_of(const MatrixPtr& source, int first, int count) {
  return count == source->rows() ? source : slice_rows(source, first, count);
}

size_t hash_of_row(const Matrix& matrix, int index, EncodedRow& row) {
  row.resize(matrix.encoding(), matrix.columns());
  matrix.read_row(index, row);
  const auto hash = [](const auto& part) {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(part.data()), part.size() * sizeof(part[0])});
  };
  return hash(row.codes) + 3 * hash(row.scales) + 5 * hash(row.sub_block_scales);
}

}  // namespace

Weights::Weights(const Graph& graph, const Precision& precision, const Kernels& kernels, ThreadPool& pool)
    : kernels_(kernels), pool_(pool), node_bytes_(pool.nodes().size()) {
  add(graph, precision);
  if (graph.draft_head() != nullptr) add(*graph.draft_head(), precision);
}

void Weights::add(const Graph& graph, const Precision& precision) {
  // Quantization hurts most where it can change an argmax: MoE routers are left alone, and the lm_head keeps
  // 8 bits.
  std::set<const Node*> routers;
  const Node* lm_head = nullptr;
  for (const Node& node : graph.nodes()) {
    if (std::holds_alternative<op::TopKRouter>(node.op)) routers.insert(&graph.nodes()[node.inputs[0].node]);
    if (std::holds_alternative<op::Linear>(node.op)) lm_head = &node;
  }

  const int bits = precision.quantization_bits;
  for (const Node& node : graph.nodes()) {
    if (const auto* linear = std::get_if<op::Linear>(&node.op)) {
      const int own_bits = bits == 0 || linear->keep_precision || routers.contains(&node) ? 0
                           : &node == lm_head                                             ? 8
                                                                                          : bits;
      const Projection& projection = linear->projection;
      const PackedProjection*& packed = by_matrix_and_bits_[{projection.weight.get(), own_bits}];
      if (packed != nullptr && packed->bias == projection.bias) {
        by_projection_[&projection] = packed;
      } else {
        add(projection, own_bits, precision.float32);
        packed = &of(projection);
      }
    } else {
      for (const Projection* projection : projections_of(node.op)) add(*projection, bits, precision.float32);
    }
  }
}

void Weights::add(const Projection& projection, int quantization_bits, bool float32) {
  MatrixPtr source = projection.weight;
  if (quantization_bits != 0 && source->encoding().is_plain()) source = quantized(source, quantization_bits);
  if (float32 && !source->encoding().is_plain()) source = widened(source);
  const PackedMatrix matrix = plan_packing(*source, kernels_, !float32);
  PackedProjection& packed = projections_.emplace_back(
      PackedProjection{matrix, input_format(*source, matrix), projection.bias, source});
  add_shards(packed);
  by_projection_[&projection] = &packed;
  scratch_bytes_ = std::max(scratch_bytes_, kScratchPerBlock * matrix.blocks * kernels_.panel_width);
}

// Each node takes the part of every matrix that its threads take of every job.
void Weights::add_shards(PackedProjection& projection) {
  const PackedMatrix& whole = projection.matrix;
  const std::vector<ThreadPool::Node>& nodes = pool_.nodes();
  int total = 0;
  for (const ThreadPool::Node& node : nodes) total += node.speed;
  int before = 0;
  for (size_t node = 0; node < nodes.size(); before += nodes[node++].speed) {
    const WorkRange panels = WorkRange::share(whole.panels, before, before + nodes[node].speed, total);
    if (panels.size() == 0) continue;
    const int first = panels.first * kernels_.panel_width;
    const int rows = std::min(panels.end * kernels_.panel_width, whole.rows) - first;
    PackedMatrix matrix = plan_packing(*rows_of(projection.source, first, rows), kernels_,
                                       projection.input.kind == InputFormat::Kind::kBF16);
    if (!projection.bias.empty()) matrix.bias = &projection.bias[first];
    node_bytes_[node] += packed_bytes(matrix);
    projection.shards.push_back({matrix, first, node});
  }
}

size_t Weights::bytes() const { return std::reduce(node_bytes_.begin(), node_bytes_.end()); }

void Weights::load(WeightCache* cache) {
  const Tensor entry =
      cache == nullptr || bytes() == 0 ? Tensor{} : cache->load(layout(), bytes(), [&] { return pack(); });
  // The system's cache has a file's page on whichever node first read it.
  if (entry.storage && pool_.nodes().front().id == kAnyNode) {
    map(entry);
  } else if (memory_.empty() && entry.storage) {
    copy(entry);
  } else if (memory_.empty()) {
    pack();
  }

  // A fault maps its neighbouring pages too, so some that were released are resident again.
  for (PackedProjection& projection : projections_) {
    projection.source->release_rows(0, projection.source->rows());
    projection.source.reset();
  }
}

void Weights::check_unchanged() const {
  if (mapped_) mapped_->check_unchanged();
}

// A node's shards follow each other from its start.
void Weights::point_to(std::vector<uint8_t*> starts) {
  for (PackedProjection& projection : projections_) {
    for (PackedProjection::Shard& shard : projection.shards) {
      shard.matrix.data = starts[shard.node];
      starts[shard.node] += packed_bytes(shard.matrix);
    }
  }
}

WeightCache::Parts Weights::allocate() {
  WeightCache::Parts parts;
  std::vector<uint8_t*> starts;
  for (size_t node = 0; node < node_bytes_.size(); ++node) {
    starts.push_back(memory_.emplace_back(node_bytes_[node], std::span(&pool_.nodes()[node], 1)).data());
    parts.push_back(std::as_bytes(std::span(starts.back(), node_bytes_[node])));
  }
  point_to(starts);
  return parts;
}

WeightCache::Parts Weights::pack() {
  struct WorkItem {
    const PackedProjection* projection;
    const PackedProjection::Shard* shard;
    int first;
    int end;
  };
  WeightCache::Parts parts = allocate();
  // In the order of their threads, so that the first write places a page even where mbind is forbidden.
  std::vector<WorkItem> items;
  for (size_t node = 0; node < node_bytes_.size(); ++node) {
    for (const PackedProjection& projection : projections_) {
      const auto shard = std::ranges::find(projection.shards, node, &PackedProjection::Shard::node);
      if (shard == projection.shards.end()) continue;
      const PackedMatrix& matrix = shard->matrix;
      const int panels = static_cast<int>(divide_up(kWorkItemBytes * matrix.panels, packed_bytes(matrix)));
      for (int first = 0; first < matrix.panels; first += panels)
        items.push_back({&projection, &*shard, first, std::min(first + panels, matrix.panels)});
    }
  }

  // Small claims, since a job can be preempted only between them, and other models may be serving.
  pool_.run(static_cast<int>(items.size()), {.most = 8}, [&](int first, int end, int) {
    for (const WorkItem& item : std::span(items).subspan(first, end - first)) {
      const PackedMatrix& matrix = item.shard->matrix;
      pack_panels(*rows_of(item.projection->source, item.shard->first_row, matrix.rows), matrix, kernels_,
                  item.first, item.end);
    }
  });
  return parts;
}

// The cache knows the checkpoint's content. Two rows of each matrix say which of its tensors is where.
std::string Weights::layout() const {
  std::vector<std::string> lines(projections_.size());
  pool_.run(static_cast<int>(lines.size()), {.most = 8}, [&](int first, int end, int) {
    EncodedRow row;
    for (int index = first; index < end; ++index) {
      const auto put = [&](auto... numbers) { ((lines[index] += std::to_string(numbers) + ' '), ...); };
      const PackedProjection& projection = projections_[index];
      const Matrix& source = *projection.source;
      const PackedMatrix& whole = projection.matrix;
      put(hash_of_row(source, 0, row), hash_of_row(source, source.rows() - 1, row), source.encoding().zero,
          static_cast<int>(whole.packing), whole.columns, whole.group_size, whole.sub_block_size,
          whole.header_bytes, whole.streams);
      for (const PackedProjection::Shard& shard : projection.shards) put(shard.node, shard.matrix.rows);
    }
  });
  std::string text = std::to_string(kernels_.lanes) + ' ' + std::to_string(kernels_.panel_width);
  for (const std::string& line : lines) text.append("\n").append(line);
  return text;
}

// Faulting in the pages would be half of start-up, so it goes on in the background. A request that comes
// sooner faults in those that it reads.
void Weights::map(const Tensor& entry) {
  auto* data = const_cast<uint8_t*>(reinterpret_cast<const uint8_t*>(entry.data));
  point_to({data});
  memory_.clear();
  mapped_ = entry.storage;
  prefault_ = std::jthread([data, size = bytes()](const std::stop_token& stop) {
    for (size_t first = 0; first < size && !stop.stop_requested(); first += kWorkItemBytes)
      madvise(data + first, std::min(kWorkItemBytes, size - first), MADV_POPULATE_READ);
  });
}

void Weights::copy(const Tensor& entry) {
  allocate();
  const std::byte* source = entry.data;
  for (size_t node = 0; node < node_bytes_.size(); source += node_bytes_[node++]) {
    for_pieces(pool_, node_bytes_[node], [&](size_t first, size_t size) {
      std::memcpy(memory_[node].data() + first, source + first, size);
      entry.storage->release(source + first, size);
    });
  }
}

}  // namespace sluice::cpu
