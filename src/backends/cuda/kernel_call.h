// A kernel launch, as plain data.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace sluice::cuda {

// Of device memory. The host computes with integers, and makes pointers only for the kernels' parameters.
using Address = uint64_t;

template <typename Pointee>
Pointee* pointer(Address address) {
  return std::bit_cast<Pointee*>(address);
}

struct Kernel {
  std::string module;
  std::string name;
};

struct KernelCall {
  const Kernel& kernel;
  std::array<int, 3> grid;
  int threads;
  int shared_bytes;
  const void* params;  // the kernel's one struct
};

// A fatbin in the program, one for each module that CMakeLists.txt lists.
struct Image {
  std::string_view module;
  std::string_view bytes;
};
std::span<const Image> images();

}  // namespace sluice::cuda
