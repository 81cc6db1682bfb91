#include "llm/lora/registry.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

constexpr size_t kMaxName = 256;
constexpr size_t kMaxAdapters = 1024;
// Each holds one of the threads that all requests share, perhaps for as long as a download takes.
constexpr int kMaxLoads = 4;

[[noreturn]] void refuse_absent(const char* field, std::string_view name) {
  throw RequestError(field, fmt::format("no adapter named \"{}\" is loaded", name.substr(0, kMaxName)),
                     ErrorKind::kNotFound);
}

}  // namespace

void LoraRegistry::load(const std::string& name, const std::string& source, bool replaces) {
  if (name.empty() || name.size() > kMaxName) {
    throw RequestError("lora_name", fmt::format("an adapter's name must have 1 to {} bytes, but has {}",
                                                kMaxName, name.size()));
  }
  if (source.empty()) throw RequestError("lora_path", fmt::format("the path of \"{}\" is empty", name));
  const std::shared_ptr<void> counted(nullptr, [this](void* /*null*/) { --loads_; });
  if (++loads_ > kMaxLoads) {
    throw RequestError("", fmt::format("{} adapters are being loaded already", kMaxLoads),
                       ErrorKind::kOverloaded);
  }
  const std::lock_guard one_at_a_time(loading_mutex_);
  const std::vector<LoraAdapter> before = list();
  const bool exists = std::ranges::count(before, name, &LoraAdapter::name) > 0;
  if (!exists && before.size() >= kMaxAdapters) {
    throw RequestError("lora_name", fmt::format("\"{}\" would pass the limit of {} adapters; unload one",
                                                name, kMaxAdapters));
  }
  if (std::ranges::count(model_names_, name) > 0 || (exists && !replaces)) {
    throw RequestError("lora_name", fmt::format("the name \"{}\" is taken", name));
  }

  LoraAdapter adapter{name, source};
  try {
    loader_(adapter);
  } catch (const std::runtime_error& error) {
    throw RequestError("lora_path",
                       fmt::format("the adapter \"{}\" cannot be loaded: {}", name, error.what()));
  }
  log::info(fmt::format("loaded the adapter {} from {}", name, source));

  const std::lock_guard lock(mutex_);
  std::erase_if(loaded_, [&](const LoraAdapter& other) { return other.name == name; });
  loaded_.push_back(std::move(adapter));
}

void LoraRegistry::unload(std::string_view name) {
  const std::lock_guard lock(mutex_);
  if (std::erase_if(loaded_, [&](const LoraAdapter& adapter) { return adapter.name == name; }) == 0)
    refuse_absent("lora_name", name);
}

LoraAdapter LoraRegistry::get(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(loaded_, name, &LoraAdapter::name);
  if (found == loaded_.end()) refuse_absent("model", name);
  return *found;
}

std::vector<LoraAdapter> LoraRegistry::list() const {
  const std::lock_guard lock(mutex_);
  return loaded_;
}

}  // namespace sluice::llm
