#include <cmath>
#include <cstring>

#include "backends/cpu/stages/attention.h"
#include "backends/cpu/stages/kv_entries.h"
#include "graph/numbers.h"

namespace sluice::cpu {
namespace {

void encode(const Kernels& kernels, const float* x, int count, uint16_t* out) {
  kernels.to_f16(x, count, out);
}

void encode(const Kernels&, const float* x, int count, uint8_t* out) {
  for (int i = 0; i < count; ++i) out[i] = float_to_e4m3(x[i]);
}

// One position's key and value for one head, and where they go.
struct Entry {
  const KvLayerLayout& layer;
  const float* key;
  const float* value;
  uint8_t* head;
  uint8_t* scales;
  int slot;
  uint8_t* scratch;
};

template <typename Element>
void write_floats(const Kernels& kernels, const Entry& entry) {
  const int head_dim = entry.layer.shape.head_dim;
  auto* keys = reinterpret_cast<Element*>(entry.head);
  auto* values = reinterpret_cast<Element*>(entry.head + entry.layer.key_bytes());
  auto* key = reinterpret_cast<Element*>(entry.scratch);
  encode(kernels, entry.key, head_dim, key);
  for (int i = 0; i < head_dim; ++i) keys[i * kBlockTokens + entry.slot] = key[i];
  encode(kernels, entry.value, entry.layer.shape.value_dim,
         values + entry.slot * entry.layer.padded_value_dim);
}

template <typename Element>
void write_integers(const Kernels& kernels, const Entry& entry) {
  const KvLayerLayout& layer = entry.layer;
  const int head_dim = layer.shape.head_dim;
  constexpr bool kBytes = sizeof(Element) == 1;
  auto* keys = reinterpret_cast<Element*>(entry.head) + 2 * entry.slot;
  auto* values = reinterpret_cast<Element*>(entry.head + layer.key_bytes()) +
                 entry.slot / 2 * 2 * layer.padded_value_dim + entry.slot % 2;
  auto* scales = reinterpret_cast<float*>(entry.scales) + entry.slot;
  auto* rounded = reinterpret_cast<int16_t*>(entry.scratch);
  rounded[head_dim] = 0;  // completes the last pair of an odd length
  scales[0] = kernels.to_int16(entry.key, head_dim, kBytes ? Bound::kByte : Bound::kLength, rounded);
  for (int i = 0; i < head_dim; i += 2) {
    const std::array pair{static_cast<Element>(rounded[i]), static_cast<Element>(rounded[i + 1])};
    std::memcpy(keys + i * kBlockTokens, pair.data(), sizeof pair);
  }
  scales[kBlockTokens] = kernels.to_int16(entry.value, layer.shape.value_dim,
                                          kBytes ? Bound::kByte : Bound::kLargestElement, rounded);
  for (int i = 0; i < layer.shape.value_dim; ++i) values[2 * i] = static_cast<Element>(rounded[i]);
}

// Returns the scale, which only kInt16 has.
float write_vector(const Kernels& kernels, KvFormat format, const float* x, int count, Bound bound,
                   uint8_t* out) {
  if (format == KvFormat::kInt16) return kernels.to_int16(x, count, bound, out);
  if (format == KvFormat::kF16) {
    encode(kernels, x, count, reinterpret_cast<uint16_t*>(out));
  } else if (format == KvFormat::kE4M3) {
    encode(kernels, x, count, out);
  } else {
    // As in the other formats, a masked entry must add nothing.
    std::transform(x, x + count, reinterpret_cast<float*>(out),
                   [](float value) { return std::isfinite(value) ? value : 0; });
  }
  return 1;
}

RowFunction entry_write_function(const KvLayerLayout& layer, const Operands& operands,
                                 const Workspace& workspace) {
  return [&layer, &workspace, inputs = operands.inputs](int index, const Row& row, int) {
    const KvCache& shape = layer.shape;
    if ((row.position + 1) % shape.compress_ratio != 0) return;
    for (int head = 0; head < shape.heads; ++head) {
      uint8_t* entry =
          EntryTable(workspace.cache, layer, *row.sequence, head)[row.position / shape.compress_ratio];
      std::array<float, 2> scales{};
      scales.fill(write_vector(workspace.kernels, layer.format,
                               inputs[0]->floats(index) + head * shape.head_dim, shape.head_dim,
                               Bound::kLength, entry));
      if (shape.values == KvCache::Values::kSeparate)
        scales[1] =
            write_vector(workspace.kernels, layer.format, inputs[1]->floats(index) + head * shape.value_dim,
                         shape.value_dim, Bound::kLargestElement, entry + layer.value_at());
      if (layer.format == KvFormat::kInt16)
        std::memcpy(entry + layer.scales_at(), scales.data(), sizeof scales);
    }
  };
}

}  // namespace

RowOp kv_write_op(const op::KvWrite& op, const Operands& operands, Workspace& workspace) {
  const KvLayerLayout& layer = workspace.cache.kv_layout(op.cache);
  if (layer.is_gathered) return entry_write_function(layer, operands, workspace);
  const auto write = layer.format == KvFormat::kInt16  ? write_integers<int16_t>
                     : layer.format == KvFormat::kInt8 ? write_integers<int8_t>
                     : layer.format == KvFormat::kE4M3 ? write_floats<uint8_t>
                                                       : write_floats<uint16_t>;
  workspace.need_scratch((std::max(layer.shape.head_dim, layer.shape.value_dim) + 1) * sizeof(int16_t));
  RowOp result(layer.shape.heads, [&layer, &workspace, write, inputs = operands.inputs](
                                      int index, const Row& row, Slice slice, int worker) {
    uint8_t* block = workspace.cache.block(
        layer.group, row.sequence->block_tables[layer.group][row.position / kBlockTokens]);
    const int first = slice.start(layer.shape.heads);
    for (int head = first; head < first + slice.size(layer.shape.heads); ++head) {
      write(workspace.kernels, {layer, inputs[0]->floats(index) + head * layer.shape.head_dim,
                                inputs[1]->floats(index) + head * layer.shape.value_dim,
                                block + layer.offset + head * layer.head_bytes(),
                                block + layer.scales_offset + head * kBlockScaleBytes,
                                row.position % kBlockTokens, workspace.scratch<uint8_t>(worker)});
    }
  });
  result.scattered_bytes = layer.shape.heads * layer.key_bytes();
  return result;
}

}  // namespace sluice::cpu
