// Reads --kv-transfer-config and the flags beside it.
#pragma once

#include "cli/settings.h"
#include "sluice/kv_transfer.h"

namespace sluice::cli {

// Throws for a connector that sluice lacks, and logs the keys that have no effect.
KvTransferConfig kv_transfer_config(const Settings& settings);

}  // namespace sluice::cli
