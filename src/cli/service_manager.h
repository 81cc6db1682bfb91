// Notices to systemd, as sd_notify(3) describes them. The protocol is one datagram, and is meant to be used
// without libsystemd, which a wheel could not count on.
#pragma once

#include <optional>
#include <string_view>

namespace sluice::cli {

// Such as "READY=1". It does nothing unless NOTIFY_SOCKET is set.
void notify_service_manager(std::string_view state);

// The seconds within which it wants each "WATCHDOG=1", if it wants any.
std::optional<double> watchdog_seconds();

}  // namespace sluice::cli
