#include "base/cpu_binding.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <set>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace sluice {
namespace {

// With fewer fast cores than this, the slow ones add more than they hold up.
constexpr int kEnoughFastCores = 4;
// On fewer cores the system's scheduler does as well, and can move a thread away from a busy core.
constexpr int kLeastPinned = 4;

constexpr std::string_view kCpuBind = "--cpu-bind (VLLM_CPU_OMP_THREADS_BIND)";

using Numbers = std::set<int>;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else if (std::isspace(static_cast<unsigned char>(letter)) == 0) {
      parts.back() += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    }
  }
  return parts;
}

bool is_word(const std::string& text, const std::string& word) {
  return split(text, '|') == std::vector{word};
}

Numbers parse_cpus(const std::vector<std::string>& lists, std::string_view flag) {
  Numbers cpus;
  for (const std::string& list : lists) {
    for (const std::string& part : split(list, ',')) {
      std::vector<int> ends;
      for (const std::string& digits : split(part, '-')) {
        int cpu = -1;
        const char* end = digits.data() + digits.size();
        ends.push_back(std::from_chars(digits.data(), end, cpu).ptr == end ? cpu : -1);
      }
      if (ends.size() > 2 || ends.front() < 0 || ends.front() > ends.back() || ends.back() >= CPU_SETSIZE) {
        throw std::invalid_argument(fmt::format(
            "{} has '{}', which is not a list of CPUs below {}, such as 0-7,16", flag, list, CPU_SETSIZE));
      }
      for (int cpu = ends.front(); cpu <= ends.back(); ++cpu) cpus.insert(cpu);
    }
  }
  return cpus;
}

std::string list_text(const Numbers& numbers) {
  std::string text;
  for (const int number : numbers) {
    if (!numbers.contains(number - 1)) {
      text += fmt::format("{}{}", text.empty() ? "" : ",", number);
    } else if (!numbers.contains(number + 1)) {
      text += fmt::format("-{}", number);
    }
  }
  return text;
}

Numbers cpus_of(const std::vector<Core>& cores) {
  Numbers cpus;
  for (const Core& core : cores) cpus.insert(core.cpus.begin(), core.cpus.end());
  return cpus;
}

Numbers nodes_of(const std::vector<Core>& cores) {
  Numbers nodes;
  for (const Core& core : cores) nodes.insert(core.node);
  return nodes;
}

// vLLM has an entry for each worker. Here one engine does the work of all its tensor-parallel workers, and so
// takes all their entries.
template <typename Entry>
std::vector<Entry> own_entries(const std::vector<Entry>& entries, const CpuBinding& binding,
                               std::string_view flag) {
  const size_t each = entries.size() / binding.ranks;
  if (each == 0)
    throw std::invalid_argument(fmt::format("{} needs an entry for each of {} ranks, but has {}", flag,
                                            binding.ranks, entries.size()));
  return {entries.begin() + binding.rank * each, entries.begin() + (binding.rank + 1) * each};
}

bool names_cpus(const CpuBinding& binding) {
  return !is_word(binding.cpu_bind, "auto") && !is_word(binding.cpu_bind, "nobind");
}

void check_allowed(const Numbers& asked, const Numbers& allowed, std::string_view flag, std::string_view what,
                   std::vector<std::string>& warnings) {
  Numbers missing = asked;
  for (const int number : allowed) missing.erase(number);
  if (missing.empty()) return;
  const std::string text = fmt::format("{} names {} {}, but this process may use only {}", flag, what,
                                       list_text(missing), list_text(allowed));
  if (missing == asked) throw std::invalid_argument(text);
  warnings.push_back(text + "; the others are left out");
}

// The cores that the lists leave. For --cpu-bind, each hardware thread counts as one.
std::vector<Core> listed_cores(std::vector<Core> cores, const CpuBinding& binding,
                               std::vector<std::string>& warnings) {
  const bool by_cpu = names_cpus(binding);
  if (!by_cpu && binding.numa_bind_cpus.empty()) {
    const std::vector<int> own = own_entries(binding.numa_bind_nodes, binding, "--numa-bind-nodes");
    const Numbers nodes(own.begin(), own.end());
    check_allowed(nodes, nodes_of(cores), "--numa-bind-nodes", "nodes", warnings);
    std::erase_if(cores, [&](const Core& core) { return !nodes.contains(core.node); });
    return cores;
  }
  const std::string_view flag = by_cpu ? kCpuBind : "--numa-bind-cpus";
  const Numbers cpus = parse_cpus(
      own_entries(by_cpu ? split(binding.cpu_bind, '|') : binding.numa_bind_cpus, binding, flag), flag);
  check_allowed(cpus, cpus_of(cores), flag, "CPUs", warnings);
  if (by_cpu && !(binding.numa_bind_cpus.empty() && binding.numa_bind_nodes.empty()))
    warnings.push_back(fmt::format("{} takes the place of --numa-bind-nodes and --numa-bind-cpus", flag));
  std::vector<Core> listed;
  for (Core& core : cores) {
    std::erase_if(core.cpus, [&](int cpu) { return !cpus.contains(cpu); });
    if (!by_cpu && !core.cpus.empty()) listed.push_back(core);
    for (size_t i = 0; by_cpu && i < core.cpus.size(); ++i)
      listed.push_back({{core.cpus[i]}, core.node, core.is_slow});
  }
  return listed;
}

// One of `ranks` equal runs. With more ranks than cores, some share a core.
std::vector<Core> share_of(const std::vector<Core>& cores, int rank, int ranks) {
  const size_t first = cores.size() * rank / ranks;
  const size_t end = std::max(first + 1, cores.size() * (rank + 1) / ranks);
  return {cores.begin() + first, cores.begin() + end};
}

// Ranks that --numa-bind-nodes gives the same nodes divide their cores.
std::vector<Core> share_of_nodes(const std::vector<Core>& cores, CpuBinding binding) {
  const int rank = binding.rank;
  const auto entries = [&] { return own_entries(binding.numa_bind_nodes, binding, "--numa-bind-nodes"); };
  const std::vector<int> own = entries();
  int before = 0;
  int sharing = 0;
  for (binding.rank = 0; binding.rank < binding.ranks; ++binding.rank) {
    if (entries() != own) continue;
    ++sharing;
    if (binding.rank < rank) ++before;
  }
  return share_of(cores, before, sharing);
}

// A step ends with its slowest thread, so slow cores are used only if they are needed.
void drop_slow_cores(std::vector<Core>& cores, int threads) {
  if (std::ranges::count(cores, false, &Core::is_slow) < kEnoughFastCores) return;
  for (size_t index = cores.size(); index-- > 0 && std::ssize(cores) > threads;) {
    if (cores[index].is_slow) cores.erase(cores.begin() + index);
  }
}

std::vector<Core> own_cores(std::vector<Core> cores, const CpuBinding& binding,
                            std::vector<std::string>& warnings) {
  if (!binding.has_lists()) {
    drop_slow_cores(cores, binding.threads * binding.ranks);
    return share_of(cores, binding.rank, binding.ranks);
  }
  cores = listed_cores(std::move(cores), binding, warnings);
  if (names_cpus(binding) || !binding.numa_bind_cpus.empty()) return cores;
  drop_slow_cores(cores, binding.threads);
  return share_of_nodes(cores, binding);
}

}  // namespace

bool CpuBinding::has_lists() const {
  return names_cpus(*this) || !numa_bind_nodes.empty() || !numa_bind_cpus.empty();
}

void CpuBinding::check() const {
  if (names_cpus(*this)) parse_cpus(split(cpu_bind, '|'), kCpuBind);
  parse_cpus(numa_bind_cpus, "--numa-bind-cpus");
  for (const int node : numa_bind_nodes) {
    if (node < 0)
      throw std::invalid_argument(fmt::format("--numa-bind-nodes has {}, which is below 0", node));
  }
  if (numa_bind == false && !(numa_bind_nodes.empty() && numa_bind_cpus.empty()))
    throw std::invalid_argument("--numa-bind-nodes and --numa-bind-cpus cannot be used with --no-numa-bind");
}

ThreadPlacement place_threads(const Topology& topology, const CpuBinding& binding, int quota) {
  binding.check();
  ThreadPlacement placement;
  std::vector<Core> cores = own_cores(topology.cores, binding, placement.warnings);
  std::ranges::sort(cores, {}, [](const Core& core) { return std::pair(core.node, core.cpus.front()); });
  const int count = static_cast<int>(cores.size());
  const int threads = binding.threads > 0 ? binding.threads : std::clamp(quota / binding.ranks, 1, count);
  placement.threads.resize(threads);
  if (is_word(binding.cpu_bind, "nobind") && !binding.has_lists()) return placement;

  // Threads that do not fill their cores are not pinned: another server would choose the same ones.
  const bool is_confined = binding.has_lists() || binding.ranks > 1;
  const bool pins = names_cpus(binding) || (threads == count && (is_confined || threads >= kLeastPinned) &&
                                            !is_word(binding.cpu_bind, "nobind"));
  const bool by_node =
      topology.can_place_memory && binding.numa_bind.value_or(is_confined || 2 * threads >= count);
  if (!pins && !by_node && !is_confined) return placement;

  std::map<int, std::vector<Core>> neighbours;
  for (const Core& core : cores) neighbours[by_node ? core.node : kAnyNode].push_back(core);
  std::vector<Core> used;
  for (int thread = 0; thread < threads; ++thread) {
    const Core& core = cores[static_cast<size_t>(thread) * count / threads];
    const int node = by_node ? core.node : kAnyNode;
    const Numbers cpus = pins ? cpus_of({core}) : cpus_of(neighbours[node]);
    placement.threads[thread] = {{cpus.begin(), cpus.end()}, node, pins && core.is_slow ? 1 : 2};
    used.push_back({placement.threads[thread].cpus, node});
  }
  // The system gives the caller the one core that is left, and two servers' callers need not share it.
  if (!is_confined) placement.threads.front().cpus.clear();

  placement.summary = fmt::format("{} CPUs {}", pins ? "pinned to" : "on", list_text(cpus_of(used)));
  if (by_node) placement.summary += " of NUMA nodes " + list_text(nodes_of(used));
  return placement;
}

}  // namespace sluice
