#include "backends/ggml/library.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <string>
#include <utility>

namespace sluice::ggml {
namespace {

namespace fs = std::filesystem;
using Version = std::pair<int, int>;

constexpr Version kOldest{0, 12};
constexpr Version kFirstWithSnapshotCount{0, 15};

struct Library {
  Version version;
  void* gated_delta_net = nullptr;
  void (*set_precision)(ggml_tensor*, ggml_prec) = nullptr;
  bool (*set_accumulator)(ggml_tensor*, ggml_prec) = nullptr;
};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// An empty folder stands for wherever the system's loader looks.
std::vector<fs::path> library_folders() {
  if (const std::string given = variable("SLUICE_GGML"); !given.empty()) return {given};
  std::error_code ignored;
  std::vector<fs::path> folders = {fs::read_symlink("/proc/self/exe", ignored).parent_path() / "ggml"};
  if (const std::string conda = variable("CONDA_PREFIX"); !conda.empty())
    folders.push_back(fs::path(conda) / "lib");
  folders.emplace_back();
  return folders;
}

// A ggml that CMake installed does not look beside itself for its parts, but takes those that are open
// already. Any that fails here is named when the library itself is opened.
void open_parts(const fs::path& folder, const std::string& suffix) {
  dlopen((folder / ("libggml-base" + suffix)).c_str(), RTLD_NOW);
  std::error_code ignored;
  for (const fs::directory_entry& file : fs::directory_iterator(folder, ignored)) {
    const std::string name = file.path().filename();
    if (name.starts_with("libggml-") && name.ends_with(suffix)) dlopen(file.path().c_str(), RTLD_NOW);
  }
}

void* open_handle() {
  if (variable("SLUICE_GGML") == "off") throw Missing("SLUICE_GGML is off");
  for (const fs::path& folder : library_folders()) {
    for (const char* suffix : {".so.1", ".so.0"}) {
      const std::string name = std::string("libggml") + suffix;
      std::error_code ignored;
      if (!folder.empty() && !fs::exists(folder / name, ignored)) continue;
      if (!folder.empty()) open_parts(folder, suffix);
      if (void* handle = dlopen((folder / name).c_str(), RTLD_NOW)) return handle;
      const std::string reason = dlerror();
      if (!reason.starts_with(name)) throw Missing("ggml cannot be loaded: " + reason);
    }
  }
  const std::string given = variable("SLUICE_GGML");
  throw Missing(given.empty() ? "ggml is not installed; set SLUICE_GGML to the folder that holds libggml.so"
                              : "SLUICE_GGML names " + given + ", which holds no libggml.so.0 or .1");
}

template <typename Pointer>
void find(void* handle, const char* name, Pointer& pointer) {
  pointer = reinterpret_cast<Pointer>(dlsym(handle, name));
  if (pointer == nullptr) {
    throw Missing(std::string("the installed ggml has no ") + name + "; sluice needs ggml 0.12 or later");
  }
}

void log_faults(ggml_log_level level, const char* text, void* /*context*/) {
  if (level == GGML_LOG_LEVEL_ERROR || level == GGML_LOG_LEVEL_WARN) std::fprintf(stderr, "ggml: %s", text);
}

// Some packages link their backends into the library; others ship each as a module.
void load_backends() {
  if (ggml_backend_dev_count() > 0) return;
  Dl_info place{};
  dladdr(reinterpret_cast<void*>(ggml_backend_load_all), &place);
  const fs::path folder = fs::canonical(place.dli_fname).parent_path();
  for (const fs::path& modules : {folder, folder.parent_path() / "bin"}) {
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(modules.c_str());
  }
  if (ggml_backend_dev_count() == 0) ggml_backend_load_all();
}

Library open_library() {
  void* handle = open_handle();
  Library library;
  find(handle, "ggml_version", ggml_version);
  char dot = 0;
  std::istringstream(ggml_version()) >> library.version.first >> dot >> library.version.second;
  if (library.version < kOldest)
    throw Missing(std::string("the installed ggml is ") + ggml_version() + "; sluice needs 0.12 or later");
#define SLUICE_GGML_FIND(name) find(handle, #name, name);
  SLUICE_GGML_FUNCTIONS(SLUICE_GGML_FIND)
#undef SLUICE_GGML_FIND
  find(handle, "ggml_gated_delta_net", library.gated_delta_net);
  if (dlsym(handle, "ggml_prec_set_acc") != nullptr) {
    find(handle, "ggml_prec_set_acc", library.set_accumulator);
  } else {
    find(handle, "ggml_flash_attn_ext_set_prec", library.set_precision);
  }
  ggml_log_set(log_faults, nullptr);
  load_backends();
  return library;
}

const Library& library() {
  static const Library opened = open_library();
  return opened;
}

std::vector<Device> open_devices() {
  library();
  std::vector<Device> found;
  for (size_t index = 0; index < ggml_backend_dev_count(); ++index) {
    ggml_backend_dev_t handle = ggml_backend_dev_get(index);
    DeviceInfo info{ggml_backend_dev_name(handle), ggml_backend_dev_description(handle),
                    ggml_backend_reg_name(ggml_backend_dev_backend_reg(handle))};
    const auto type = ggml_backend_dev_type(handle);
    if (type == GGML_BACKEND_DEVICE_TYPE_CPU) {
      info.name = kCpuDeviceName;
    } else if (type == GGML_BACKEND_DEVICE_TYPE_GPU) {
      info.kind = DeviceInfo::Kind::kGpu;
    } else if (type == GGML_BACKEND_DEVICE_TYPE_IGPU) {
      info.kind = DeviceInfo::Kind::kIntegratedGpu;
    } else {
      continue;  // BLAS and the like, which only multiply
    }
    ggml_backend_dev_memory(handle, &info.free_bytes, &info.total_bytes);
    found.push_back({std::move(info), handle});
  }
  return found;
}

}  // namespace

std::string version() {
  library();
  return ggml_version();
}

Device named_device(const std::string& name) {
  for (const Device& device : open_devices()) {
    if (device.info.name == name) return device;
  }
  throw std::runtime_error("ggml has no device named " + name);
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found;
  for (Device& device : open_devices()) found.push_back(std::move(device.info));
  return found;
}

void accumulate_in_f32(ggml_tensor* flash_attention) {
  if (library().set_accumulator != nullptr) {
    library().set_accumulator(flash_attention, GGML_PREC_F32);
  } else {
    library().set_precision(flash_attention, GGML_PREC_F32);
  }
}

ggml_tensor* gated_delta_net(ggml_context* context, ggml_tensor* queries, ggml_tensor* keys,
                             ggml_tensor* values, ggml_tensor* decay, ggml_tensor* beta, ggml_tensor* state) {
  const auto call = [&](auto... arguments) {
    using Function = ggml_tensor* (*)(decltype(arguments)...);
    return reinterpret_cast<Function>(library().gated_delta_net)(arguments...);
  };
  const auto [dim, heads, rows, sequences] = values->ne;
  if (library().version < kFirstWithSnapshotCount) {
    return call(context, queries, keys, values, decay, beta,
                ggml_reshape_4d(context, state, dim * dim * heads, 1, sequences, 1));
  }
  return call(context, queries, keys, values, decay, beta,
              ggml_reshape_4d(context, state, dim, dim, heads, sequences), int64_t{1});
}

Owned<ggml_context> new_context(size_t tensors) {
  const size_t bytes = tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensors, false);
  return Owned<ggml_context>(ggml_init({.mem_size = bytes, .mem_buffer = nullptr, .no_alloc = true}));
}

Owned<ggml_backend_buffer> allocate(ggml_context* context, const Device& device, const char* what) {
  if (ggml_get_first_tensor(context) == nullptr) return nullptr;
  Owned<ggml_backend_buffer> buffer(
      ggml_backend_alloc_ctx_tensors_from_buft(context, ggml_backend_dev_buffer_type(device.handle)));
  if (!buffer) {
    throw std::runtime_error(device.info.name + " has no room for " + what +
                             "; free some of its memory, or lower --gpu-memory-utilization");
  }
  return buffer;
}

}  // namespace sluice::ggml
