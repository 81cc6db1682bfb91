#include <cstring>

#include "backends/cpu/stages/attention.h"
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
  encode(kernels, entry.value, head_dim, values + entry.slot * entry.layer.padded_dim);
}

void write_int16(const Kernels& kernels, const Entry& entry) {
  const KvLayerLayout& layer = entry.layer;
  const int head_dim = layer.shape.head_dim;
  auto* keys = reinterpret_cast<int16_t*>(entry.head) + 2 * entry.slot;
  auto* values = reinterpret_cast<int16_t*>(entry.head + layer.key_bytes()) +
                 entry.slot / 2 * 2 * layer.padded_dim + entry.slot % 2;
  auto* scales = reinterpret_cast<float*>(entry.scales) + entry.slot;
  auto* rounded = reinterpret_cast<int16_t*>(entry.scratch);
  rounded[head_dim] = 0;  // completes the last pair of an odd length
  scales[0] = kernels.to_int16(entry.key, head_dim, Bound::kLength, rounded);
  for (int i = 0; i < head_dim; i += 2)
    std::memcpy(keys + i * kBlockTokens, rounded + i, 2 * sizeof(int16_t));
  scales[kBlockTokens] = kernels.to_int16(entry.value, head_dim, Bound::kLargestElement, rounded);
  for (int i = 0; i < head_dim; ++i) values[2 * i] = rounded[i];
}

}  // namespace

RowFunction kv_write_function(const op::KvWrite& op, const Operands& operands, Workspace& workspace) {
  const KvLayerLayout& layer = workspace.cache.kv_layout(op.cache);
  const auto write = layer.format == KvFormat::kInt16  ? write_int16
                     : layer.format == KvFormat::kE4M3 ? write_floats<uint8_t>
                                                       : write_floats<uint16_t>;
  workspace.need_scratch((layer.shape.head_dim + 1) * layer.element_bytes());
  return [&layer, &workspace, write, inputs = operands.inputs](int index, const Row& row, int worker) {
    uint8_t* block = workspace.cache.block(
        layer.group, row.sequence->block_tables[layer.group][row.position / kBlockTokens]);
    for (int head = 0; head < layer.shape.heads; ++head) {
      const int column = head * layer.shape.head_dim;
      write(workspace.kernels, {layer, inputs[0]->floats(index) + column, inputs[1]->floats(index) + column,
                                block + layer.offset + head * layer.head_bytes(),
                                block + layer.scales_offset + head * kBlockScaleBytes,
                                row.position % kBlockTokens, workspace.scratch<uint8_t>(worker)});
    }
  };
}

}  // namespace sluice::cpu
