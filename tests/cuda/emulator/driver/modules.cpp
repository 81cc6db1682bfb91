// Modules, their kernels, and launches.
#include <cstring>

#include "emulator/driver/driver.h"
#include "emulator/instructions/decoder.h"
#include "emulator/machine/launch.h"
#include "emulator/ptx/fatbin.h"

namespace sluice::emulator {

struct Module {
  int device;
  std::string text;
  ModuleSyntax syntax;
  GlobalAddresses globals;
  std::map<std::string_view, CUfunction> kernels;
  bool is_unloaded = false;
};

struct Kernel {
  int device;
  std::shared_ptr<Module> module;
  const Function* function;
  std::optional<uint32_t> most_dynamic_shared_bytes;
  std::optional<Program> decoded;

  const Program& program() {
    if (!decoded) decoded = decode_kernel(module->syntax, *function, module->globals);
    return *decoded;
  }
};

namespace {

constexpr uint32_t kMostParameterBytes = 32764;
// Without __launch_bounds__, ptxas may give each thread 255 registers.
constexpr uint32_t kMostThreadsWithoutBounds = kRegistersPerBlock / 256;

void allocate_globals(Memory& memory, Module& module) {
  for (const auto& [name, variable] : module.syntax.variables) {
    if (variable.space == "shared") continue;
    require(variable.bytes > 0 && variable.initializer.size() * variable.type.bytes <= variable.bytes,
            CUDA_ERROR_INVALID_PTX, "variable {} has no size, or too many values", name);
    module.globals[name] = memory.allocate(module.device, variable.bytes).address();
  }
  for (const auto& [name, address] : module.globals) {
    const Variable& variable = module.syntax.variables.at(name);
    std::byte* next = memory.find(address)->range(address, variable.bytes);
    std::memset(next, 0, variable.bytes);
    for (const Operand& element : variable.initializer) {
      uint64_t bits = element.bits(variable.type.is_wide());
      if (element.kind == Operand::kName) {
        require(module.globals.contains(element.name), CUDA_ERROR_INVALID_PTX,
                "the address of {} in variable {} is not emulated", element.name, name);
        bits += module.globals.at(element.name);
      }
      std::memcpy(next, &bits, variable.type.bytes);
      next += variable.type.bytes;
    }
  }
}

void check_launch(Kernel& kernel, const Launch& launch) {
  const Function& function = *kernel.function;
  for (int axis = 0; axis < 3; ++axis) {
    require(launch.grid[axis] > 0 && launch.grid[axis] <= kLargestGrid[axis], CUDA_ERROR_INVALID_VALUE,
            "{}: the grid's {} is {}, and must be 1 to {}", function.name, "xyz"[axis], launch.grid[axis],
            kLargestGrid[axis]);
    require(launch.block[axis] > 0 && launch.block[axis] <= kLargestBlock[axis], CUDA_ERROR_INVALID_VALUE,
            "{}: the block's {} is {}, and must be 1 to {}", function.name, "xyz"[axis], launch.block[axis],
            kLargestBlock[axis]);
  }
  const uint32_t threads = launch.block[0] * launch.block[1] * launch.block[2];
  const uint32_t most_threads = function.max_threads != 0 ? function.max_threads : kMostThreadsPerBlock;
  require(threads <= most_threads, CUDA_ERROR_INVALID_VALUE, "{}: a block has {} threads, and may have {}",
          function.name, threads, most_threads);
  if (function.required_threads[0] != 0) {
    require(launch.block == function.required_threads, CUDA_ERROR_INVALID_VALUE,
            "{}: the block is not the one that .reqntid requires", function.name);
  } else {
    require(function.max_threads != 0 || threads <= kMostThreadsWithoutBounds,
            CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
            "{}: without __launch_bounds__, the registers of {} threads may not fit", function.name, threads);
  }

  const uint32_t fixed = kernel.program().shared_bytes;
  require(fixed <= kSharedBytesWithoutOptIn, CUDA_ERROR_INVALID_PTX,
          "{} has {} bytes of static shared memory", function.name, fixed);
  const uint32_t most_dynamic = kernel.most_dynamic_shared_bytes.value_or(kSharedBytesWithoutOptIn - fixed);
  require(launch.dynamic_shared_bytes <= most_dynamic, CUDA_ERROR_INVALID_VALUE,
          "{}: {} bytes of dynamic shared memory are more than its MAX_DYNAMIC_SHARED_SIZE_BYTES of {}",
          function.name, launch.dynamic_shared_bytes, most_dynamic);
}

std::vector<std::byte> pack_parameters(const Function& function, void** values) {
  const std::vector<uint32_t> offsets = parameter_offsets(function);
  require(offsets.back() <= kMostParameterBytes, CUDA_ERROR_INVALID_VALUE, "{} has {} bytes of parameters",
          function.name, offsets.back());
  std::vector<std::byte> packed(offsets.back());
  for (size_t i = 0; i < function.parameters.size(); ++i) {
    require(values != nullptr && values[i] != nullptr, CUDA_ERROR_INVALID_VALUE,
            "{}: parameter {} is missing", function.name, i);
    std::memcpy(&packed[offsets[i]], values[i], function.parameters[i].bytes);
  }
  return packed;
}

}  // namespace

void Driver::unload_modules(int device) {
  kernels.remove_all(device);
  modules.remove_all(device);
}

}  // namespace sluice::emulator

using namespace sluice::emulator;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return driver_call(__func__, [&](Driver& driver) {
    const Device& device = driver.current();
    driver.forbid_during_capture_or_collective();
    require(image != nullptr, CUDA_ERROR_INVALID_VALUE, "the image is null");
    auto module =
        std::make_shared<Module>(Module{device.ordinal, extract_ptx(image, device.card.architecture)});
    module->syntax = parse_module(module->text);
    require(module->syntax.architecture <= device.card.architecture, CUDA_ERROR_INVALID_PTX,
            "the PTX is for sm_{}, and the card is sm_{}", module->syntax.architecture,
            device.card.architecture);
    allocate_globals(driver.memory, *module);
    output(handle) = driver.modules.add<CUmodule>(std::move(module));
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return driver_call(__func__, [&](Driver& driver) {
    driver.forbid_during_capture_or_collective();
    Module& module = *driver.modules.at(handle);
    driver.finish(module.device);
    for (const auto& [name, kernel] : module.kernels) driver.kernels.remove(kernel);
    for (const auto& [name, address] : module.globals) driver.memory.free(address);
    module.is_unloaded = true;
    driver.modules.remove(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule handle, const char* name) {
  return driver_call(__func__, [&](Driver& driver) {
    const std::shared_ptr<Module>& module = driver.modules.at(handle);
    const auto found = module->syntax.functions.find(name);
    require(found != module->syntax.functions.end() && found->second.is_kernel, CUDA_ERROR_NOT_FOUND,
            "the module has no kernel {}", name);
    CUfunction& known = module->kernels[found->first];
    if (known == nullptr) {
      known = driver.kernels.add<CUfunction>(
          std::make_shared<Kernel>(Kernel{module->device, module, &found->second}));
    }
    output(kernel) = known;
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return driver_call(__func__, [&](Driver& driver) {
    Kernel& kernel = *driver.kernels.at(handle);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      return require(value >= -1 && value <= 100, CUDA_ERROR_INVALID_VALUE, "the carveout is {}%", value);
    }
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED,
            "function attribute {} is not emulated", static_cast<int>(attribute));
    const int64_t fixed = kernel.program().shared_bytes;
    const int most = driver.devices[kernel.device].card.shared_bytes_per_block;
    require(value >= 0 && fixed + value <= most, CUDA_ERROR_INVALID_VALUE,
            "{}: {} static and {} dynamic bytes of shared memory are more than the card's {}",
            kernel.function->name, fixed, value, most);
    kernel.most_dynamic_shared_bytes = value;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned int grid_x, unsigned int grid_y, unsigned int grid_z,
                        unsigned int block_x, unsigned int block_y, unsigned int block_z,
                        unsigned int shared_bytes, CUstream stream_handle, void** parameters, void** extra) {
  return driver_call(__func__, [&](Driver& driver) {
    const std::shared_ptr<Kernel>& kernel = driver.kernels.at(handle);
    Stream& stream = driver.stream(stream_handle);
    require(kernel->device == stream.device && kernel->device == driver.current().ordinal,
            CUDA_ERROR_INVALID_HANDLE,
            "{} is of device {}, the stream of device {}, and the context of device {}",
            kernel->function->name, kernel->device, stream.device, driver.current().ordinal);
    require(extra == nullptr, CUDA_ERROR_NOT_SUPPORTED, "parameters in `extra` are not emulated");
    if (stream.capture == nullptr) stream.depth = std::max(stream.depth, driver.host_depth) + 1;
    const Launch launch = {{grid_x, grid_y, grid_z},
                           {block_x, block_y, block_z},
                           shared_bytes,
                           pack_parameters(*kernel->function, parameters),
                           stream.capture == nullptr ? stream.depth : 0};
    check_launch(*kernel, launch);
    driver.submit(stream, [kernel, launch, &driver] {
      require(!kernel->module->is_unloaded, CUDA_ERROR_LAUNCH_FAILED, "the module of {} has been unloaded",
              kernel->function->name);
      run_kernel(kernel->program(), launch, driver.memory, kernel->device, driver.next_seed++);
    });
  });
}
