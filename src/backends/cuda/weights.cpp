#include "backends/cuda/weights.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/device.h"
#include "base/thread_pool.h"

namespace sluice::cuda {
namespace {

constexpr int kAlignment = 256;
constexpr size_t kWorkItemBytes = size_t{4} << 20;

// What one thread packs and copies at a time.
struct WorkItem {
  size_t bytes;
  std::function<void(std::span<std::byte> staging, const Stream& stream, Address base)> upload;
};

bool is_lone(const std::vector<MatrixPart>& parts) {
  return parts.size() == 1 && !parts.front().odd_rows.weight && parts.front().rows.bias.empty();
}

// Rows [first, end) of a part, which starts at `part_row` of its matrix.
void upload_bands(const PlacedMatrix& placed, const MatrixPart& part, int part_row, int first, int end,
                  std::span<std::byte> staging, const Stream& stream, Address base) {
  const size_t band_bytes = placed.packing.band_bytes(placed.columns);
  const std::span<std::byte> records = staging.first(band_bytes * ((end - first) / kRecordRows));
  const std::span<float> scales(reinterpret_cast<float*>(&staging[records.size()]), end - first);
  std::ranges::fill(staging, std::byte{0});
  const int period = part.odd_rows.weight ? 2 : 1;
  const int source_end = std::min(end / period, part.rows.weight->rows());
  RowPacker packer;
  for (int row = first; row < source_end * period; ++row) {
    const Matrix& source = *(row % period == 0 ? part.rows : part.odd_rows).weight;
    scales[row - first] = packer.pack(source, row / period, placed.packing, row % kRecordRows,
                                      records.subspan((row - first) / kRecordRows * band_bytes, band_bytes));
  }
  for (const MatrixPtr& source : {part.rows.weight, part.odd_rows.weight}) {
    if (source) source->release_rows(first / period, source_end - first / period);
  }
  stream.upload(base + placed.records + (part_row + first) / kRecordRows * band_bytes, records);
  stream.upload(base + placed.row_scales + (part_row + first) * sizeof(float), std::as_bytes(scales));
}

void add_work(const PlacedMatrix& placed, const std::vector<MatrixPart>& parts,
              std::vector<WorkItem>& items) {
  const size_t band_bytes = placed.packing.band_bytes(placed.columns) + kRecordRows * sizeof(float);
  const int step = kRecordRows * static_cast<int>(std::max<size_t>(1, kWorkItemBytes / band_bytes));
  for (int part_row = 0; const MatrixPart& part : parts) {
    for (int first = 0; first < part.padded_rows(); first += step) {
      const int end = std::min(first + step, part.padded_rows());
      items.push_back(
          {band_bytes * ((end - first) / kRecordRows),
           [&placed, &part, part_row, first, end](auto staging, const Stream& stream, Address base) {
             upload_bands(placed, part, part_row, first, end, staging, stream, base);
           }});
    }
    part_row += part.padded_rows();
  }
}

void add_work(size_t offset, const Matrix& table, std::vector<WorkItem>& items) {
  const size_t row_bytes = table.columns() * sizeof(float);
  const int step = static_cast<int>(std::max<size_t>(1, kWorkItemBytes / row_bytes));
  for (int first = 0; first < table.rows(); first += step) {
    const int count = std::min(step, table.rows() - first);
    items.push_back(
        {count * row_bytes, [=, &table](std::span<std::byte> staging, const Stream& stream, Address base) {
           decode_rows(table, first, count, reinterpret_cast<float*>(staging.data()));
           table.release_rows(first, count);
           stream.upload(base + offset + first * row_bytes, staging);
         }});
  }
}

}  // namespace

PackedMatrix PlacedMatrix::at(Address weights, int stacked) const {
  return {pointer<char>(weights + records),
          pointer<float>(weights + row_scales),
          pointer<float>(weights + bias),
          packing.layout,
          rows / stacked,
          packing.packed_columns(columns)};
}

PlacedMatrix Weights::add_matrix(std::vector<MatrixPart> parts, const Packing& packing) {
  for (const PendingMatrix& other : matrices_) {
    if (is_lone(parts) && is_lone(other.parts) && other.placed.packing == packing &&
        other.parts.front().rows.weight == parts.front().rows.weight)
      return other.placed;
  }
  std::vector<float> bias;
  for (const MatrixPart& part : parts) {
    const size_t first = bias.size();
    const size_t period = part.odd_rows.weight ? 2 : 1;
    bias.resize(first + part.padded_rows());
    for (size_t i = 0; i < part.rows.bias.size(); ++i) bias[first + i * period] = part.rows.bias[i];
    for (size_t i = 0; i < part.odd_rows.bias.size(); ++i) bias[first + 2 * i + 1] = part.odd_rows.bias[i];
  }
  PlacedMatrix placed{packing, static_cast<int>(bias.size()), parts.front().rows.weight->columns()};
  placed.records = reserve(placed.record_bytes());
  placed.row_scales = reserve(placed.rows * sizeof(float));
  placed.bias = *add(bias);
  formats_[packing.input == Dtype::kSplit ? "three bf16" : std::string(format_name(packing.layout.format))] +=
      placed.record_bytes();
  matrices_.push_back({placed, std::move(parts)});
  return placed;
}

Constant Weights::add_table(MatrixPtr table) {
  const size_t bytes = sizeof(float) * table->rows() * table->columns();
  formats_["f32"] += bytes;
  return tables_.emplace_back(reserve(bytes), std::move(table)).first;
}

size_t Weights::reserve(size_t bytes) { return std::exchange(bytes_, bytes_ + round_up(bytes, kAlignment)); }

Constant Weights::add_bytes(std::span<const std::byte> values) {
  if (values.empty()) return std::nullopt;
  std::vector<std::byte> padded(round_up(values.size(), 16));
  std::ranges::copy(values, padded.begin());
  const size_t offset = reserve(padded.size());
  constants_.emplace_back(offset, std::move(padded));
  return offset;
}

void Weights::upload(const Stream& stream, Address base, ThreadPool& pool) {
  for (const auto& [offset, values] : constants_) stream.upload(base + offset, values);
  std::vector<WorkItem> items;
  for (const PendingMatrix& matrix : matrices_) add_work(matrix.placed, matrix.parts, items);
  for (const auto& [offset, table] : tables_) add_work(offset, *table, items);
  size_t largest = 0;
  for (const WorkItem& item : items) largest = std::max(largest, item.bytes);

  // Each thread has a stream of its own, so that it waits for no other's copies.
  struct Worker {
    Stream stream;
    PinnedBuffer staging;
  };
  std::vector<std::optional<Worker>> workers(pool.size());
  pool.run_each(static_cast<int>(items.size()), [&](int index, int thread) {
    std::optional<Worker>& worker = workers[thread];
    if (!worker) worker = Worker{Stream(stream.device()), PinnedBuffer(stream.device(), largest)};
    items[index].upload(worker->staging.bytes().first(items[index].bytes), worker->stream, base);
    worker->stream.wait();
  });
  stream.wait();
  matrices_.clear();
  tables_.clear();
  constants_.clear();
}

void decode_rows(const Matrix& matrix, int first, int count, float* out) {
  EncodedRow row;
  row.resize(matrix.encoding(), matrix.columns());
  const size_t columns = matrix.columns();
  for (int i = 0; i < count; ++i) {
    matrix.read_row(first + i, row);
    decode_row(matrix.encoding(), row, {out + i * columns, columns});
  }
}

}  // namespace sluice::cuda
