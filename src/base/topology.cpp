#include "base/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string_view>

namespace sluice {
namespace {

// Favoured cores have a clock some 5% above the others', and hwloc counts them as a kind of their own.
constexpr double kSlowBelow = 0.8;

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap new_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

struct CpuKind {
  Bitmap cpus = new_bitmap();
  double capacity = 0;  // 0 where it is unknown, like the next
  double frequency = 0;
  bool is_atom = false;
};

Bitmap slow_cpus(hwloc_topology_t topology) {
  std::vector<CpuKind> kinds(std::max(0, hwloc_cpukinds_get_nr(topology, 0)));
  CpuKind best{.is_atom = true};
  for (unsigned index = 0; index < kinds.size(); ++index) {
    CpuKind& kind = kinds[index];
    unsigned count = 0;
    hwloc_info_s* infos = nullptr;
    hwloc_cpukinds_get_info(topology, index, kind.cpus.get(), nullptr, &count, &infos, 0);
    for (unsigned i = 0; i < count; ++i) {
      const std::string_view name = infos[i].name;
      if (name == "LinuxCapacity") kind.capacity = std::strtod(infos[i].value, nullptr);
      if (name == "FrequencyMaxMHz") kind.frequency = std::strtod(infos[i].value, nullptr);
      if (name == "CoreType") kind.is_atom = std::string_view(infos[i].value) == "IntelAtom";
    }
    best.capacity = std::max(best.capacity, kind.capacity);
    best.frequency = std::max(best.frequency, kind.frequency);
    best.is_atom = best.is_atom && kind.is_atom;
  }
  const auto is_below = [](double own, double most) { return own > 0 && own < kSlowBelow * most; };
  Bitmap slow = new_bitmap();
  for (const CpuKind& kind : kinds) {
    if ((kind.is_atom && !best.is_atom) || is_below(kind.capacity, best.capacity) ||
        is_below(kind.frequency, best.frequency))
      hwloc_bitmap_or(slow.get(), slow.get(), kind.cpus.get());
  }
  return slow;
}

bool has_memory_policy(hwloc_topology_t topology) {
  hwloc_membind_policy_t policy{};
  return hwloc_topology_is_thissystem(topology) != 0 &&
         hwloc_get_membind(topology, new_bitmap().get(), &policy, HWLOC_MEMBIND_THREAD) == 0 &&
         policy != HWLOC_MEMBIND_FIRSTTOUCH;
}

}  // namespace

Topology read_topology() {
  hwloc_topology_t topology = nullptr;
  const bool exists = hwloc_topology_init(&topology) == 0;
  const std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> owner(exists ? topology : nullptr,
                                                                                 hwloc_topology_destroy);
  const Bitmap allowed = new_bitmap();
  if (!exists || hwloc_topology_load(topology) != 0 ||
      hwloc_get_cpubind(topology, allowed.get(), HWLOC_CPUBIND_THREAD) != 0)
    throw std::runtime_error("hwloc cannot read this machine's topology; check the HWLOC_ variables");

  Topology result{.can_place_memory = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) > 1 &&
                                      !has_memory_policy(topology)};
  const Bitmap slow = slow_cpus(topology);
  hwloc_obj_t last_core = nullptr;
  for (hwloc_obj_t cpu = nullptr;
       (cpu = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu)) != nullptr;) {
    if (hwloc_bitmap_isset(allowed.get(), cpu->os_index) == 0) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, cpu);
    if (core == nullptr || core != last_core) {
      result.cores.push_back({.node = hwloc_bitmap_first(cpu->nodeset),
                              .is_slow = hwloc_bitmap_isset(slow.get(), cpu->os_index) != 0});
    }
    result.cores.back().cpus.push_back(static_cast<int>(cpu->os_index));
    last_core = core;
  }
  if (result.cores.empty())
    throw std::runtime_error(
        "hwloc finds none of the CPUs that this process may use; check the HWLOC_ variables");
  return result;
}

}  // namespace sluice
