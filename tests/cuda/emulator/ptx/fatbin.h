// The container in which nvcc packs a module's PTX and its machine code for each architecture.
#pragma once

#include <string>

namespace sluice::emulator {

// `image` is a fatbin, or PTX that ends in a NUL. Of a fatbin's PTX, this takes the newest that a card of
// `architecture` (86 for sm_86) can run.
std::string extract_ptx(const void* image, int architecture);

}  // namespace sluice::emulator
