#include "engine/kv_transfer/record_keys.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "engine/kv_transfer/kv_connector.h"

namespace sluice::engine {

Digest record_key(const LayoutId& layout, const Digest& prefix, int end, int pool) {
  std::array<std::byte, sizeof prefix + sizeof pool> name{};
  std::memcpy(name.data(), prefix.data(), sizeof prefix);
  std::memcpy(name.data() + sizeof prefix, &pool, sizeof pool);
  Digest key = digest(end > kShortPrefix ? layout.of_long_prefixes : layout.of_short_prefixes, name);
  std::copy_n(layout.of_short_prefixes.begin(), kModelIdBytes, key.begin());
  return key;
}

Digest RecordKeys::of(const BlockRef& ref, int end) {
  end = std::min(end, (ref.index + 1) * kBlockTokens);
  return record_key(layout_, prefix(end), end, ref.pool);
}

Digest RecordKeys::prefix(int end) {
  const size_t blocks = end / kBlockTokens;
  while (whole_.size() <= blocks)
    whole_.push_back(
        extend(whole_.back(), tokens_.subspan((whole_.size() - 1) * kBlockTokens, kBlockTokens)));
  if (end % kBlockTokens == 0) return whole_[blocks];
  return extend(whole_[blocks], tokens_.subspan(blocks * kBlockTokens, end % kBlockTokens));
}

}  // namespace sluice::engine
