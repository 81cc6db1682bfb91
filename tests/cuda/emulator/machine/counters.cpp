#include "emulator/machine/counters.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>

namespace sluice::emulator {
namespace {

constexpr int kBanks = 32;
constexpr int kBankBytes = 4;
constexpr int kSectorBytes = 32;

// The active lanes' addresses, in units of 2^`unit_bits` bytes, in order and each once. They are kept in
// `storage`.
std::span<uint64_t> distinct(const Addresses& addresses, Mask active, int unit_bits, Addresses& storage) {
  auto* end = storage.begin();
  for_each_lane(active, [&](int lane) { *end++ = addresses[lane] >> unit_bits; });
  if (!std::is_sorted(storage.begin(), end)) std::sort(storage.begin(), end);
  return {storage.begin(), std::unique(storage.begin(), end)};
}

}  // namespace

// Shared memory serves 128 bytes at a time: a warp's 4-byte accesses, a half warp's of 8 bytes, or a quarter
// warp's of 16. Each such phase takes as many wavefronts as the most different words that it has in one bank.
void Counters::count_shared(int line, Access access, const Addresses& addresses, Mask active, int bytes) {
  Site& site = shared_[access != Access::kLoad][line];
  ++site.requests;
  const int unit_bits = std::countr_zero<unsigned>(std::max(bytes, kBankBytes));
  const int lanes = kBanks * kBankBytes >> unit_bits;
  for (int first = 0; first < kLanes; first += lanes) {
    const Mask phase = active & kAllLanes >> (kLanes - lanes) << first;
    if (phase == 0) continue;
    site.ideal += 1;
    Mask banks = 0;
    for_each_lane(phase, [&](int lane) { banks |= 1U << ((addresses[lane] >> unit_bits) & (lanes - 1)); });
    if (std::popcount(banks) == std::popcount(phase)) {
      site.actual += 1;
      continue;
    }
    Addresses storage;
    std::array<int, kBanks> depths{};
    for (const uint64_t element : distinct(addresses, phase, unit_bits, storage)) ++depths[element % lanes];
    site.actual += *std::max_element(depths.begin(), depths.end());
  }
}

void Counters::count_global(int line, Access access, const Addresses& addresses, Mask active, int bytes) {
  if (active == 0) return;
  Site& site = global_[access != Access::kLoad][line];
  ++site.requests;
  Addresses storage;
  uint64_t previous = ~uint64_t{0};
  for (const uint64_t address : distinct(addresses, active, 0, storage)) {
    site.ideal += bytes;
    const uint64_t sector = address / kSectorBytes;
    if (sector == previous) continue;
    previous = sector;
    site.actual += kSectorBytes;
    if (access == Access::kLoad) sectors_read_[sector / kSectorsPerPage].set(sector % kSectorsPerPage);
  }
}

std::string Counters::json() const {
  uint64_t sectors = 0;
  for (const auto& [page, bits] : sectors_read_) sectors += bits.count();
  std::string text = fmt::format(R"("mma": {}, "distinct_bytes_read": {})", mma_, sectors * kSectorBytes);
  const auto append = [&](const char* name, const Sites& sites, const char* ideal, const char* actual) {
    text += fmt::format(R"(, "{}": [)", name);
    for (const auto& [line, site] : sites) {
      text += fmt::format(R"({}{{"line": {}, "requests": {}, "{}": {}, "{}": {}}})",
                          text.back() == '[' ? "" : ", ", line, site.requests, ideal, site.ideal, actual,
                          site.actual);
    }
    text += ']';
  };
  append("shared_loads", shared_[0], "ideal_wavefronts", "wavefronts");
  append("shared_stores", shared_[1], "ideal_wavefronts", "wavefronts");
  append("global_loads", global_[0], "useful_bytes", "sector_bytes");
  append("global_stores", global_[1], "useful_bytes", "sector_bytes");
  return text;
}

}  // namespace sluice::emulator
