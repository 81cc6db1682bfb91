// NCCL's kernels spin until every rank has launched its own. Allocating, freeing and loading a module may
// wait for those kernels while they hold up other threads' launches, which would be a deadlock. So such
// calls, by a vision encoder or another model, run only between the steps that have collectives.
#pragma once

#include <mutex>
#include <shared_mutex>

namespace sluice::cuda {

// Is held for the length of a step. Several models may hold it at once.
std::shared_lock<std::shared_mutex> begin_collectives();

// Is held around one such call.
std::unique_lock<std::shared_mutex> pause_collectives();

// The calling thread is a rank's, and so must not wait for the step that it is a part of.
void exempt_thread_from_pauses();

}  // namespace sluice::cuda
