#include "backends/cuda/adapter.h"

#include "backends/cuda/kernels/rowwise.h"
#include "backends/cuda/weights.h"

namespace sluice::cuda {

static_assert(LowRank::kMaxRank <= kRowScratchFloats);

DeviceAdapter::DeviceAdapter(const std::vector<LowRank>& sites, const std::vector<DevicePtr>& devices)
    : sites_(static_cast<int>(sites.size())) {
  std::vector<float> values;
  std::vector<float> up_rows;
  std::vector<std::pair<size_t, size_t>> starts;
  for (const auto& [down, up] : sites) {
    const size_t rank = down ? down->rows() : 0;
    const size_t inputs = down ? down->columns() : 0;
    const size_t outputs = down ? up->rows() : 0;
    const auto [down_at, up_at] = starts.emplace_back(values.size(), values.size() + rank * inputs);
    if (!down) continue;
    values.resize(up_at + rank * outputs);
    decode_rows(*down, 0, down->rows(), &values[down_at]);
    up_rows.resize(rank * outputs);
    decode_rows(*up, 0, up->rows(), up_rows.data());
    for (size_t i = 0; i < up_rows.size(); ++i) values[up_at + i % rank * outputs + i / rank] = up_rows[i];
  }

  const size_t table_bytes = sites.size() * sizeof(LoraWeights);
  for (const DevicePtr& device : devices) {
    const Address base = memory_.emplace_back(device, table_bytes + values.size() * sizeof(float)).address();
    const auto at = [&](size_t index) { return pointer<float>(base + table_bytes + index * sizeof(float)); };
    std::vector<LoraWeights> table(sites.size());
    for (size_t i = 0; i < sites.size(); ++i) {
      if (sites[i].down) table[i] = {at(starts[i].first), at(starts[i].second), sites[i].down->rows()};
    }
    const Stream stream(device);
    stream.upload(base, std::as_bytes(std::span(table)));
    stream.upload(base + table_bytes, std::as_bytes(std::span(values)));
    stream.wait();
  }
}

}  // namespace sluice::cuda
