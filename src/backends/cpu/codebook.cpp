#include "backends/cpu/codebook.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>

#include "backends/cpu/memory.h"

namespace sluice::cpu {
namespace {

constexpr int kSlotBits = 14;
constexpr uint64_t kLowBits = 0x0101010101010101;

}  // namespace

const CodebookPacker& CodebookPacker::of(const Codebook& codebook) {
  static std::mutex mutex;
  static std::map<const Codebook*, CodebookPacker> packers;
  const std::lock_guard lock(mutex);
  return packers.try_emplace(&codebook, codebook).first->second;
}

CodebookPacker::CodebookPacker(const Codebook& codebook)
    : entries_(codebook.values.size() / codebook.width), slots_(size_t{1} << kSlotBits) {
  std::vector<int8_t> levels = codebook.values;
  std::ranges::sort(levels);
  levels.erase(std::unique(levels.begin(), levels.end()), levels.end());
  const int high_bits = std::max(8, static_cast<int>(std::bit_width(entries_.size() - 1))) - 8;
  const int count = kQuantBlock / codebook.width;
  if (levels.size() > 8 || count * high_bits > 16) throw std::logic_error("a codebook is too large to pack");
  packed_ = {.entries = entries_.data(),
             .width = codebook.width,
             .has_signs = codebook.has_signs,
             .high_bits = high_bits,
             .block_bytes = count + (codebook.has_signs ? 4 : 0) + divide_up(count * high_bits, 8),
             .unit = codebook.unit};
  for (size_t i = 0; i < levels.size(); ++i) {
    packed_.levels[i] = static_cast<uint8_t>(kCodebookZero + levels[i]);
    packed_.levels[8 + i] = static_cast<uint8_t>(kCodebookZero - levels[i]);
  }
  for (int index = 0; index < std::ssize(entries_); ++index) {
    const int8_t* entry = &codebook.values[static_cast<size_t>(index) * codebook.width];
    for (int i = 0; i < codebook.width; ++i)
      entries_[index] |= (std::ranges::find(levels, entry[i]) - levels.begin()) << (i % 4 * 8 + i / 4 * 4);
    uint64_t values = 0;
    std::memcpy(&values, entry, codebook.width);
    slots_[find(values)] = {values, index};
  }
}

size_t CodebookPacker::find(uint64_t values) const {
  size_t slot = values * 0x9E3779B97F4A7C15 >> (64 - kSlotBits);
  while (slots_[slot].index >= 0 && slots_[slot].values != values) slot = (slot + 1) % slots_.size();
  return slot;
}

void CodebookPacker::pack_row(const uint8_t* codes, int columns, uint8_t* panel, int output,
                              int width) const {
  const int index_lines = kQuantBlock / packed_.width / 4;
  const int lines = index_lines + (packed_.has_signs ? 1 : 0);
  const int high_bytes = packed_.block_bytes - 4 * lines;
  for (int first = 0; first < columns; first += kQuantBlock, panel += packed_.block_bytes * width) {
    uint32_t words[3] = {};
    uint32_t high = 0;
    int entry = 0;
    const auto put = [&](uint64_t values) {
      const int index = slots_[find(values)].index;
      if (index < 0) throw std::logic_error("a run of weights is not in its codebook");
      words[entry / 4] |= (index & 0xFFU) << (entry % 4 * 8);
      high |= static_cast<uint32_t>(index) >> 8 << (entry++ * packed_.high_bits);
    };
    for (int run = 0; run < kQuantBlock / 8 && first + 8 * run < columns; ++run) {
      uint64_t values = 0;
      std::memcpy(&values, codes + first + 8 * run, sizeof values);
      values ^= kLowBits << 7;
      if (packed_.has_signs) {
        const uint64_t negative = values >> 7 & kLowBits;
        values = (values ^ negative * 0xFF) + negative;
        words[index_lines] |= static_cast<uint32_t>(negative | negative >> 31) << (2 * run);
      }
      put(packed_.width == 8 ? values : values & UINT32_MAX);
      if (packed_.width == 4) put(values >> 32);
    }
    for (int line = 0; line < lines; ++line)
      std::memcpy(panel + (line * width + output) * 4, &words[line], 4);
    std::memcpy(panel + lines * width * 4 + output * high_bytes, &high, high_bytes);
  }
}

}  // namespace sluice::cpu
