#include "backends/cuda/collective_gate.h"

namespace sluice::cuda {
namespace {

// Without it, the overlapping steps of several models could keep a pause waiting forever.
std::mutex turnstile;
std::shared_mutex gate;
thread_local bool is_exempt = false;

}  // namespace

std::shared_lock<std::shared_mutex> begin_collectives() {
  const std::lock_guard turn(turnstile);
  return std::shared_lock(gate);
}

std::unique_lock<std::shared_mutex> pause_collectives() {
  if (is_exempt) return {};
  const std::lock_guard turn(turnstile);
  return std::unique_lock(gate);
}

void exempt_thread_from_pauses() { is_exempt = true; }

}  // namespace sluice::cuda
