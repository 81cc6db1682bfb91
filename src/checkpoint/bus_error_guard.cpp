#include "checkpoint/bus_error_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <mutex>

namespace sluice::checkpoint {

// The handler may take no lock, so slots are reused and never freed.
struct BusErrorGuard::Slot {
  std::atomic<std::byte*> begin = nullptr;  // null while it is free
  std::atomic<size_t> size = 0;
  std::atomic<bool> has_faulted = false;
  Slot* next = nullptr;
};

namespace {

using Slot = BusErrorGuard::Slot;

std::atomic<Slot*> slots = nullptr;
struct sigaction earlier_action;

void on_bus_error(int number, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;  // rather than a signal that was sent
  for (Slot* slot = slots; is_fault && slot != nullptr; slot = slot->next) {
    std::byte* begin = slot->begin;
    const size_t size = slot->size;
    if (begin == nullptr || info->si_addr < begin || info->si_addr >= begin + size || begin != slot->begin)
      continue;
    slot->has_faulted = true;
    if (::mmap(begin, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) return;
  }
  if ((earlier_action.sa_flags & SA_SIGINFO) != 0) return earlier_action.sa_sigaction(number, info, context);
  ::sigaction(SIGBUS, &earlier_action, nullptr);
  if (!is_fault) std::raise(SIGBUS);  // a fault repeats itself
}

Slot& claim_slot(std::span<std::byte> mapping) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (slots == nullptr) {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    ::sigaction(SIGBUS, &action, &earlier_action);
  }
  Slot* slot = slots;
  while (slot != nullptr && slot->begin != nullptr) slot = slot->next;
  if (slot == nullptr) slots = slot = new Slot{.next = slots};
  slot->has_faulted = false;
  slot->size = mapping.size();
  slot->begin = mapping.data();
  return *slot;
}

}  // namespace

BusErrorGuard::BusErrorGuard(std::span<std::byte> mapping) : slot_(claim_slot(mapping)) {}

BusErrorGuard::~BusErrorGuard() { slot_.begin = nullptr; }

bool BusErrorGuard::has_faulted() const { return slot_.has_faulted; }

}  // namespace sluice::checkpoint
