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

template <typename Element>
RowFunction writer(const KvPlace& place, const Operands& operands, Workshop& workshop) {
  workshop.need_scratch(place.shape.head_dim * sizeof(Element));
  return [&place, &workshop, inputs = operands.inputs](int index, const Row& row, int worker) {
    const int head_dim = place.shape.head_dim;
    const int slot = row.position % kPageTokens;
    const PageId page = row.sequence->page_tables[place.group][row.position / kPageTokens];
    uint8_t* head = workshop.cache.page(place.group, page) + place.offset;
    auto* key = workshop.scratch<Element>(worker);
    for (int column = 0; column < place.shape.heads * head_dim;
         column += head_dim, head += place.head_bytes()) {
      auto* keys = reinterpret_cast<Element*>(head);
      auto* values = reinterpret_cast<Element*>(head + place.key_bytes());
      encode(workshop.kernels, inputs[0]->floats(index) + column, head_dim, key);
      for (int i = 0; i < head_dim; ++i) keys[i * kPageTokens + slot] = key[i];
      encode(workshop.kernels, inputs[1]->floats(index) + column, head_dim, values + slot * place.padded_dim);
    }
  };
}

}  // namespace

RowFunction kv_write_function(const op::KvWrite& op, const Operands& operands, Workshop& workshop) {
  const KvPlace& place = workshop.cache.kv_place(op.cache);
  return place.fp8 ? writer<uint8_t>(place, operands, workshop) : writer<uint16_t>(place, operands, workshop);
}

}  // namespace sluice::cpu
