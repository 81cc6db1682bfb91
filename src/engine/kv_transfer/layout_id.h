// The layout id is measured, so that nobody has to remember to change it.
#pragma once

#include <string_view>

#include "engine/kv_transfer/record_keys.h"

namespace sluice::engine {

// Runs a fixed prompt, and hashes `fingerprint` with the bytes that this leaves in the cache. So it changes
// with the stored format and with the arithmetic, and not with a release that alters neither. The pools must
// be unused so far.
LayoutId measure_layout_id(ModelRunner& runner, const KvCacheSpec& spec, Pools& pools,
                           std::string_view fingerprint);

}  // namespace sluice::engine
