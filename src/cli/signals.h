// The signals that a server waits for.
#pragma once

namespace sluice::cli {

enum class Signal { kNone, kStop, kReload };

// Call it first, so that a SIGHUP during a long load does not end the process. It is then seen later.
void catch_reload_signal();
// Until this is called, SIGINT and SIGTERM end the process at once.
void catch_stop_signals();

// kNone if the time ran out first. For one thread.
Signal await_signal(double seconds);

}  // namespace sluice::cli
