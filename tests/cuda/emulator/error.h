// How the emulator refuses a call or stops a kernel: with the driver's code, and a message for stderr.
#pragma once

#include <fmt/core.h>

// The driver's functions are all that the library exports.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <stdexcept>
#include <string>

namespace sluice::emulator {

struct Error : std::runtime_error {
  Error(CUresult code, const std::string& message) : std::runtime_error(message), code(code) {}
  CUresult code;
};

template <typename... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(CUresult code, fmt::string_view format,
                                                 const Args&... args) {
  throw Error(code, fmt::vformat(format, fmt::make_format_args(args...)));
}

template <typename... Args>
void require(bool condition, CUresult code, const char* format, const Args&... args) {
  if (!condition) fail(code, format, args...);
}

}  // namespace sluice::emulator
